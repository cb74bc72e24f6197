"""Data-parallel training, against PyTorch in one process with the whole batch."""

import numpy as np
import pytest
import torch
from jobs import results
from programs.shared import batch
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch_file


def one_process(start, steps):
    params = [torch.tensor(x, requires_grad=True) for x in start]
    table, weight, bias, head = params
    optimizer, losses = torch.optim.AdamW(params, 0.05), []
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(steps):
        ids, labels = map(torch.tensor, batch(step))
        optimizer.zero_grad()
        logits = (table[ids].mean(1) @ weight.T + bias).tanh() @ head.T
        (loss := torch.nn.functional.cross_entropy(logits, labels)).backward()
        torch.nn.utils.clip_grad_norm_(params, 0.5)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses, [x.detach().numpy() for x in params]


def assert_trained_as_one(start, losses, ranks):
    expected, params = one_process(start, len(losses))
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    for i, param in enumerate(params):
        np.testing.assert_allclose(ranks[0]["end"][i], param, atol=1e-4)
        assert len({x["end"][i].tobytes() for x in ranks}) == 1


@pytest.mark.parametrize("count", [None, 2, 3, 4])
def test_losses_equal_those_of_one_process(tmp_path, count):
    ranks = results(count, "training.py", tmp_path, "plain", 6)
    assert_trained_as_one(ranks[0]["start"], ranks[-1]["losses"], ranks)
    for found in ranks:
        assert found["traces"] == 2
        # Kernels of the backward pass run between the buckets of the last replay.
        assert len(set(found["sent at"])) >= 3 if count else not found["sent at"]


def test_sharded_state_resumes_on_another_number_of_ranks(tmp_path):
    runs = [(3, "sharded", 4), (2, "sharded", 8), (None, "plain", 10)]
    jobs, names = [], []
    for count, kind, steps in runs:
        jobs.append(results(count, "training.py", tmp_path, kind, steps))
        names.append(sorted(load_file(tmp_path / "model.safetensors")))
    losses = [loss for ranks in jobs for loss in ranks[0]["losses"]]
    assert len(losses) == 10 and names[0] == names[1] == names[2]
    assert_trained_as_one(jobs[0][0]["start"], losses, jobs[-1])
    assert [[x["moments"] for x in ranks] for ranks in jobs] == [[72, 64, 40], [80, 96], [176]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def corners(folder):
    return results(3, "corners.py", folder)


def test_ranks_count_by_their_rows_even_if_they_have_none(corners):
    means = [[np.arange(n).mean()] * 2 for n in (6, 6, 5, 4, 2)]
    np.testing.assert_allclose([x["batches"] for x in corners], [means] * 3, rtol=1e-6)


def test_a_weight_may_be_a_tensor_that_changes(corners):
    means = [np.average(range(3), weights=1 + i * np.arange(3)) for i in range(4)]
    np.testing.assert_allclose([x["counted"] for x in corners], [means] * 3, rtol=1e-6)


def test_gradients_accumulate_and_unused_parameters_get_none(corners):
    assert [(x["accumulated"], x["unused"]) for x in corners] == [(pytest.approx(3), None)] * 3


def test_mistakes_name_their_cause(corners):
    for found in corners:
        assert "rank 1 has a gradient for parameter 1" in found["gradients"]
        assert "rank 2 has tensor 0 as dtypes.float32 of shape (2,)" in found["model"]
        assert found["lengths"] == "ValueError: a batch has one length, not [2, 1]"
        assert "the weight is a count" in found["weight"]


def test_sharded_masters_add_up_small_steps_and_all_ranks_skip_an_overflow(corners, folder):
    moved = 16 / 1024
    assert [x["mixed"] for x in corners] == [([[1 - moved, 2 - moved], [3 - moved]], 2**15)] * 3
    assert load_torch_file(folder / "mixed.safetensors")["masters.1"].tolist() == [3 - moved]
