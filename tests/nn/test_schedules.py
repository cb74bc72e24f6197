"""Learning-rate schedules against PyTorch's, stepped inside and outside a jitted function."""

import pytest
import torch
from torch.optim import lr_scheduler

from tinycore import Tensor, TinyJit, nn
from tinycore.nn import optim

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


def one_cycle(**settings):
    def make(library, optimizer):
        momentum = {"cycle_momentum": False} if library is lr_scheduler else {}
        return library.OneCycleLR(optimizer, 0.5, 13, **settings, **momentum)

    return make


def warm_up_then_decay(library, optimizer):
    parts = [
        library.LinearLR(optimizer, 0.1, total_iters=3),
        library.CosineAnnealingLR(optimizer, 5, 0.02),
        library.ExponentialLR(optimizer, 0.5),
    ]
    return library.SequentialLR(optimizer, parts, [3, 8])


SCHEDULES = {
    "step": lambda library, x: library.StepLR(x, 3, 0.5),
    "milestones": lambda library, x: library.MultiStepLR(x, [2, 7, 7], 0.3),
    "exponential": lambda library, x: library.ExponentialLR(x, 0.9),
    "cosine": lambda library, x: library.CosineAnnealingLR(x, 8, 0.01),
    "linear": lambda library, x: library.LinearLR(x, 0.25, 0.75, 6),
    "one cycle": one_cycle(),
    "one linear cycle": one_cycle(anneal_strategy="linear", pct_start=0.5, div_factor=10),
    "sequential": warm_up_then_decay,
}


@pytest.mark.parametrize("jitted", ["nothing", "the optimizer", "both"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_each_step_uses_the_rate_that_pytorch_would(device, name, jitted):
    w = Tensor([0.0])
    optimizer, peer = optim.SGD([w], 0.2), torch.optim.SGD([torch.zeros(1)], 0.2)
    schedule, peer_schedule = SCHEDULES[name](optim, optimizer), SCHEDULES[name](lr_scheduler, peer)

    def step():
        optimizer.zero_grad()
        (-w.assign(w * 0)).sum().backward()
        optimizer.step()
        if jitted == "both":
            schedule.step()

    run = step if jitted == "nothing" else TinyJit(step)
    for _ in range(13):
        run()
        assert w.item() == pytest.approx(peer.param_groups[0]["lr"], rel=1e-5)
        peer_schedule.step()
        if jitted != "both":
            schedule.step()


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"patience": 1, "factor": 0.5, "threshold": 0.05},
        {"patience": 0, "cooldown": 2, "min_lr": 0.003},
        {"mode": "max", "patience": 2, "threshold": 0.5, "threshold_mode": "abs"},
    ],
    ids=str,
)
def test_the_rate_falls_on_a_plateau(device, settings, jit):
    optimizer, peer = optim.SGD([Tensor([0.0])], 0.2), torch.optim.SGD([torch.zeros(1)], 0.2)
    schedule = optim.ReduceLROnPlateau(optimizer, **settings)
    peer_schedule, step = lr_scheduler.ReduceLROnPlateau(peer, **settings), TinyJit(schedule.step)
    for metric in [5, 4, 3.9, 3.95, 4.2, 2, 2, 6, 6.3, 2, 1, 1, 1, float("nan"), 1]:
        step(Tensor(float(metric))) if jit else schedule.step(metric)
        peer_schedule.step(metric)
        assert optimizer.lr.item() == pytest.approx(peer.param_groups[0]["lr"], rel=1e-5)
    assert optimizer.lr.item() < 0.2


def test_a_schedule_scales_each_optimizer_of_a_group_and_resumes_from_its_state_dict(device):
    def make():
        group = optim.OptimizerGroup(optim.SGD([Tensor([0.0])], 1), optim.Adam([Tensor([0.0])], 4))
        return optim.MultiStepLR(group, [1, 2], 0.5)

    first, second = make(), make()
    first.step()
    nn.state.load_state_dict(second, nn.state.get_state_dict(first))
    second.step()
    assert [second.optimizer[i].lr.item() for i in (0, 1)] == [0.25, 1]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: optim.StepLR(x, 0), "step_size"),
        (lambda x: optim.OneCycleLR(x, 1, 10, anneal_strategy="sine"), "'sine'"),
        (lambda x: optim.SequentialLR(x, [optim.StepLR(x, 1)], [3]), "milestones"),
        (lambda x: optim.ReduceLROnPlateau(x, factor=2), "factor"),
    ],
)
def test_a_bad_setting_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call(optim.SGD([Tensor([0.0])]))
