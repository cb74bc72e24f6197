"""Each layer against PyTorch's, forward and backward."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tinycore import GlobalCounters, Tensor, TinyJit, Variable, dtypes, nn


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def share_weights(ours, theirs):
    """Give both layers the same random parameters, and return those in pairs."""
    for seed, parameter in enumerate(theirs.parameters()):
        parameter.data = torch.tensor(numbers(*parameter.shape, seed=seed + 1))
    state = nn.state.get_state_dict(ours)
    assert {name for name, x in state.items() if x.is_param} == dict(
        theirs.named_parameters()
    ).keys()
    pairs = [(state[name], parameter) for name, parameter in theirs.named_parameters()]
    for tensor, parameter in pairs:
        assert tensor.shape == parameter.shape
        tensor.assign(Tensor(parameter.detach().numpy())).realize().requires_grad = True
    return pairs


def assert_close(ours, theirs):
    assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=2e-4, atol=2e-5)


class ChannelsLast(torch.nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def same(name, *args, shape, theirs=None, **kwargs):
    def make():
        peer = theirs() if theirs else getattr(torch.nn, name)(*args, **kwargs)
        return getattr(nn, name)(*args, **kwargs), peer, shape

    return pytest.param(make, id=f"{name}{args}{kwargs or ''}")


LAYERS = [
    same("Linear", 5, 3, shape=(2, 4, 5)),
    same("Linear", 5, 3, bias=False, shape=(5,)),
    same("Conv1d", 4, 2, 3, 2, 1, shape=(2, 4, 7)),
    same("Conv1d", 2, 2, 4, padding="same", dilation=3, shape=(1, 2, 7)),
    same("Conv2d", 4, 6, (2, 3), padding="same", groups=2, shape=(2, 4, 5, 4)),
    same("Conv2d", 2, 3, 3, stride=2, padding="valid", bias=False, shape=(1, 2, 6, 5)),
    same("Conv2d", 2, 2, (2, 2, 2), shape=(1, 2, 3, 3, 3), theirs=lambda: torch.nn.Conv3d(2, 2, 2)),
    same("ConvTranspose1d", 4, 2, 3, stride=2, output_padding=1, shape=(2, 4, 3)),
    same("ConvTranspose2d", 4, 6, 3, 2, 1, groups=2, dilation=2, shape=(1, 4, 3, 2)),
    same("BatchNorm2d", 3, shape=(2, 3, 4, 2)),
    same("BatchNorm3d", 2, affine=False, track_running_stats=False, shape=(2, 2, 2, 3, 2)),
    same("BatchNorm", 3, shape=(5, 3), theirs=lambda: torch.nn.BatchNorm1d(3)),
    same("GroupNorm", 2, 6, shape=(2, 6, 3, 2)),
    same("GroupNorm", 2, 6, affine=False, shape=(2, 6)),
    same(
        "InstanceNorm", 3, shape=(2, 3, 5), theirs=lambda: torch.nn.InstanceNorm1d(3, affine=True)
    ),
    same("LayerNorm", (3, 4), shape=(2, 3, 4)),
    same("LayerNorm", 4, 0.1, False, shape=(3, 4)),
    same("LayerNorm2d", 3, shape=(2, 3, 2, 4), theirs=lambda: ChannelsLast(3)),
    same("RMSNorm", 6, 1e-3, shape=(2, 3, 6)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("make", LAYERS)
def test_a_layer_trains_like_that_of_pytorch_plainly_and_replayed(device, make):
    ours, theirs, shape = make()
    pairs = share_weights(ours, theirs)

    @TinyJit
    @Tensor.train()
    def run(x, weights):
        y = ours(x)
        return y, *y.gradient(x, *(tensor for tensor, _ in pairs), gradient=weights)

    for seed in range(3 if device == "CPU" else 1):
        x = torch.tensor(numbers(*shape, seed=seed), requires_grad=True)
        y = theirs(x)
        weights = numbers(*y.shape, seed=9)
        gradients = torch.autograd.grad(y, [x, *theirs.parameters()], torch.tensor(weights))
        found = run(Tensor(x.detach().numpy(), requires_grad=True), Tensor(weights))
        for a, b in zip(found, [y, *gradients], strict=True):
            assert_close(a, b)


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("jit", [False, True])
def test_batch_norm_tracks_running_statistics_and_infers_with_them(device, jit, momentum):
    ours, theirs = nn.BatchNorm(3, momentum=momentum), torch.nn.BatchNorm1d(3, momentum=momentum)
    share_weights(ours, theirs)
    run = TinyJit(ours) if jit else ours
    for seed in range(4):
        x = numbers(4, 3, 2, seed=seed) * 2 + 5
        with Tensor.train():
            assert_close(run(Tensor(x)), theirs(torch.tensor(x)))
    GlobalCounters.reset()
    for name, buffer in theirs.named_buffers():
        assert_close(getattr(ours, name), buffer)
    assert GlobalCounters.kernel_count == 0  # they moved along with each batch
    assert_close(run(Tensor(x)), theirs.eval()(torch.tensor(x)))
    assert_close(ours.calc_stats(Tensor(x))[1], theirs.running_var)


def test_batch_norm_takes_a_symbolic_batch(device):
    ours, theirs, x = nn.BatchNorm(3), torch.nn.BatchNorm1d(3), numbers(8, 3)
    with Tensor.train():
        assert_close(ours(Tensor(x)[: Variable("n", 2, 8).bind(5)]), theirs(torch.tensor(x[:5])))
    assert_close(ours.running_var, theirs.running_var)


def test_an_embedding_adds_up_the_gradients_of_repeated_ids(device):
    ours, theirs, ids = nn.Embedding(6, 3), torch.nn.Embedding(6, 3), [[1, 5, 1], [0, 1, 5]]
    share_weights(ours, theirs)
    found, expected = ours(Tensor(ids)), theirs(torch.tensor(ids))
    found.square().sum().backward()
    expected.square().sum().backward()
    assert_close(found, expected)
    assert_close(ours.weight.grad, theirs.weight.grad)
    assert ours(Tensor([-1, 6])).tolist() == [[0, 0, 0]] * 2


@pytest.mark.parametrize("bias", [True, False])
def test_an_lstm_cell_trains_through_time(device, bias):
    ours, theirs = nn.LSTMCell(3, 2, bias), torch.nn.LSTMCell(3, 2, bias)
    pairs, found, expected = share_weights(ours, theirs), None, None
    for x in numbers(3, 2, 3):
        found, expected = ours(Tensor(x), found), theirs(torch.tensor(x), expected)
    for hidden, cell in (found, expected):
        (hidden * cell).sum().backward()
    for a, b in [*zip(found, expected), *((x.grad, y.grad) for x, y in pairs)]:
        assert_close(a, b)


@pytest.mark.parametrize("make", [nn.BatchNorm, nn.InstanceNorm, nn.LayerNorm, nn.RMSNorm])
def test_a_norm_of_halves_does_not_overflow(device, make):
    layer, x = make(4), Tensor(numbers(2, 4, 4) * 1000).half()
    with Tensor.train():
        expected = layer(x).realize()
        for parameter in nn.state.get_parameters(layer):
            if parameter.is_param:
                parameter.replace(parameter.half())
        found = layer(x)
    assert (expected.dtype, found.dtype) == (dtypes.float32, dtypes.float16)
    assert_allclose(found.numpy(), expected.numpy(), atol=2e-3)
    assert expected.numpy().std() == pytest.approx(1, abs=0.2)


def test_initial_weights_are_uniform_within_one_over_the_root_of_the_fan_in():
    Tensor.manual_seed(0)
    for layer, fan_in in ((nn.Linear(100, 50), 100), (nn.Conv2d(16, 32, 3), 144)):
        weight = layer.weight.numpy() * fan_in**0.5
        assert 0.99 < np.abs(weight).max() <= 1
        assert weight.std() == pytest.approx(3**-0.5, rel=0.03)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), ValueError, "3 input and 4 output"),
        (lambda: nn.Conv2d(3, 4, 3, 2, "same"), ValueError, "stride"),
        (lambda: nn.Conv2d(3, 4, 3, padding="full"), ValueError, "'full'"),
        (lambda: nn.GroupNorm(4, 6), ValueError, "6 channels"),
        (lambda: nn.BatchNorm(3)(Tensor.ones(2, 1, 4)), ValueError, r"\(2, 1, 4\)"),
        (Tensor.train()(lambda: nn.BatchNorm(3)(Tensor.ones(1, 3))), ValueError, "more than one"),
        (lambda: nn.LayerNorm(3)(Tensor.ones(3, 1)), ValueError, r"\(3,\), not \(3, 1\)"),
        (lambda: nn.RMSNorm(3)(Tensor.ones(3, 1)), ValueError, r"\(3, 1\)"),
        (lambda: nn.Embedding(3, 2)(Tensor([1.0])), TypeError, "float32"),
        (lambda: nn.Linear(3, 2)(Tensor.ones(4)), RuntimeError, r"\(4,\)"),
    ],
)
def test_a_bad_layer_or_input_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()
