"""Custom gradients and activation checkpoints."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinycore import Context, GlobalCounters, Tensor, TinyJit, checkpoint, custom_gradient, nn
from tinycore.runtime.buffer import Buffer


def leaf(*shape, seed=0):
    values = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    return Tensor(values / shape[-1] ** 0.5, requires_grad=True)


@custom_gradient
def rounded(x):
    return x.round(), lambda gradient: gradient


def test_a_custom_gradient_replaces_that_of_the_ops(device):
    x = Tensor([0.4, 1.7], requires_grad=True)
    y = rounded(x).realize()
    (y * y).sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 2], [0, 4])


def test_a_custom_gradient_takes_several_results_and_other_arguments(device):
    @custom_gradient
    def pair(a, factor, ids, *, b):
        return (a * factor, a * b), lambda first, second: (first + 10 * second, None, second * a)

    a, b = Tensor([1.0, 2.0], requires_grad=True), Tensor([3.0, 4.0], requires_grad=True)
    first, second = pair(a, 5, Tensor([0]), b=b)
    a.assign(a * 100)
    (first.sum() + 2 * second.sum()).backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([21, 21], [2, 4])
    assert first.sum().gradient(b)[0].tolist() == [0, 0]


def test_a_custom_gradient_is_differentiable(device):
    @custom_gradient
    def cube(x):
        return x.detach() ** 3, lambda gradient: gradient * 3 * x * x

    x = Tensor([2.0], requires_grad=True)
    assert cube(x).gradient(x)[0].gradient(x)[0].tolist() == [12]
    with Tensor.no_grad():
        assert not cube(x).requires_grad


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x, TypeError, "result, backward"),
        (lambda x: (1.0, print), TypeError, "float"),
        (lambda x: (x, lambda g: (g, g)), RuntimeError, "2 gradients for 1"),
        (lambda x: (x, lambda g: g.sum()), RuntimeError, r"shape \(\).*\(2,\)"),
        (lambda x: (x, lambda g: 1.0), TypeError, "float"),
    ],
)
def test_a_wrong_custom_gradient_says_how(function, error, words):
    x = leaf(2)
    with pytest.raises(error, match=words):
        custom_gradient(function)(x).sum().backward()


def test_contiguous_backward_gives_the_gradient_a_kernel(device):
    x, counts = leaf(8), []
    for middle in (Tensor.clone, Tensor.contiguous_backward):
        (gradient,) = middle(x * 2).sin().gradient(x, gradient=x.detach())
        GlobalCounters.reset()
        assert_allclose(gradient.numpy(), 2 * np.cos(2 * x.numpy()) * x.numpy(), rtol=1e-5)
        counts.append(GlobalCounters.kernel_count)
    assert counts == [1, 2]


def plainly(function, *args):
    return function(*args)


def test_a_checkpoint_repeats_random_draws_and_moves_statistics_once(device):
    def run(call):
        Tensor.manual_seed(3)
        x, w, norm = leaf(6, 4), leaf(4, 4, seed=1), nn.BatchNorm(4)
        norm.weight.requires_grad = True
        with Tensor.train():
            y = call(lambda x: norm((x @ w).dropout(0.5)).tanh(), x * 2)
        (y * y).sum().backward()
        Tensor.realize(x.grad, w.grad, norm.weight.grad)
        return x.grad, w.grad, norm.weight.grad, norm.running_var, norm.num_batches_tracked

    for found, expected in zip(run(checkpoint), run(plainly)):
        assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)


def test_checkpoints_nest_return_several_tensors_and_go_to_second_order(device):
    def run(call):
        x, w = leaf(3, 4), leaf(4, 4, seed=1)

        def outer(x):
            inner = call(lambda y: (y @ w).sin().realize(), rounded(x * 3))
            return inner * x, inner.exp(), x, inner.argmax()

        a, b, same, _ = call(outer, x)
        first = (a * b + same).sum().gradient(x, w)
        return *first, *(first[0] * first[0]).sum().gradient(x, w)

    for found, expected in zip(run(checkpoint), run(plainly)):
        assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("jit", [False, True])
def test_checkpoints_lower_the_peak_memory_of_a_step(monkeypatch, jit):
    rows, width, wide, blocks = 1024, 16, 128, 8
    peak, allocate = [0], Buffer.__init__

    def measured(self, *args, **kwargs):
        allocate(self, *args, **kwargs)
        peak[0] = max(peak[0], GlobalCounters.mem_used)

    monkeypatch.setattr(Buffer, "__init__", measured)

    def run(call):
        x = leaf(rows, width).detach().realize()
        weights = [(leaf(width, wide, seed=i), leaf(wide, width, seed=i)) for i in range(blocks)]
        optimizer = nn.optim.SGD(nn.state.get_parameters(weights), lr=0.1)

        def step(x):
            for up, down in weights:
                x = call(lambda x, up, down: x + (x @ up).tanh() @ down, x, up, down)
            optimizer.zero_grad()
            loss = (x * x).mean().backward()
            optimizer.step()
            return loss

        step = TinyJit(step) if jit else step
        for _ in range(3):
            peak[0] = before = GlobalCounters.mem_used
            loss = step(x).item()
        return loss, (peak[0] - before) / (rows * wide * 4)

    with Context(DEV="CPU"):
        (loss, activations), (expected, all_activations) = run(checkpoint), run(plainly)
    assert loss == pytest.approx(expected, rel=1e-5)
    assert all_activations >= blocks
    assert activations < 5
