"""Layers of random, fairly large shapes give PyTorch's results and gradients.

Small shapes never reach packing, Winograd, split folds or threads.
SHAPE_SEEDS=FIRST:STOP tries more.
"""

import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from model_gpus import TARGETS, open_model
from numpy.testing import assert_allclose

from tinycore import Context, Tensor, TinyJit, Variable

SEEDS = range(*map(int, os.environ.get("SHAPE_SEEDS", "0:8").split(":")))


def size(rng, most):
    return rng.choice(
        [rng.randint(1, 9), rng.randint(1, most), 1 << rng.randrange(most.bit_length())]
    )


def convolution(rng):
    groups, taps = rng.choice([1, 1, 1, 2, 16]), rng.choice([1, 2, 3, 3, 3, 5])
    inputs, outputs = (size(rng, 96 // groups) for _ in range(2))
    settings = {"stride": rng.choice([1, 1, 2, 3]), "padding": rng.randint(0, 2), "groups": groups}
    settings["dilation"] = rng.choice([1, 1, 1, 2])
    image = [size(rng, 30) + (taps - 1) * settings["dilation"] for _ in range(2)]
    shapes = (size(rng, 3), groups * inputs, *image), (groups * outputs, inputs, taps, taps)
    return shapes, lambda x, w: x.conv2d(w, **settings), lambda x, w: F.conv2d(x, w, **settings)


def matmul(rng):
    m, k, n = rng.sample([size(rng, 3000), size(rng, 300), size(rng, 300)], 3)
    batch, turn_left, turn_right = [size(rng, 4)] * rng.randint(0, 1), *rng.choices([0, 1], k=2)
    shapes = (*batch, *((k, m) if turn_left else (m, k))), (n, k) if turn_right else (k, n), (n,)

    def product(a, b, c):
        return (a.transpose(-1, -2) if turn_left else a) @ (b.T if turn_right else b) + c

    return shapes, product, product


def attention(rng):
    heads, rows, columns, width = size(rng, 4), size(rng, 200), size(rng, 300), size(rng, 70)
    causal, shapes = (
        rng.random() < 0.7,
        [(1, heads, length, width) for length in (rows, columns, columns)],
    )
    return (
        shapes,
        lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=causal),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
    )


def normalization(rng):
    shape = rng.sample([size(rng, 2000), size(rng, 40), size(rng, 8)], 3)
    axis, other, order = rng.randrange(3), rng.randrange(3), rng.sample(range(3), 3)

    def rows(x):
        x = (x.permute(order) + 1).softmax(axis) + x.permute(order)
        return x - x.mean(other, keepdim=True) * x.sum() / 1000

    return [shape], rows, rows


def pooling(rng):
    taps, stride = rng.randint(2, 3), rng.randint(1, 3)
    shape, padding = (
        (size(rng, 3), size(rng, 20), size(rng, 60) + 3, size(rng, 60) + 3),
        rng.randint(0, 1),
    )
    return (
        [shape],
        lambda x: x.max_pool2d((taps, taps), stride, padding=padding),
        lambda x: F.max_pool2d(x, taps, stride, padding),
    )


def close(ours, theirs):
    theirs = theirs.detach().numpy()
    assert_allclose(ours.numpy(), theirs, atol=1e-4 * max(np.abs(theirs).max(), 1))


@pytest.fixture(autouse=True, params=["CPU", pytest.param("GPU", marks=pytest.mark.slow)])
def machine(request, seed):
    cpus = ["CPU", "CPU::avx512", "CPU::avx2", "CPU::neon"]
    name = (
        cpus[seed % 4] if request.param == "CPU" else open_model(list(TARGETS)[seed % len(TARGETS)])
    )
    with Context(DEV=name):
        yield


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layer", [convolution, matmul, attention, normalization, pooling])
def test_forward_backward_and_replay_with_constant_weights(layer, seed):
    shapes, ours, theirs = layer(random.Random(f"{layer.__name__} {seed}"))
    numbers = np.random.default_rng(seed)
    arrays = [numbers.standard_normal(shape, np.float32) for shape in shapes]
    xs, ts = [Tensor(x) for x in arrays], [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = theirs(*ts)
    jitted = TinyJit(lambda x: ours(x, *xs[1:]))
    for _ in range(3):
        close(jitted(xs[0]), expected)
    weights = numbers.standard_normal(tuple(expected.shape), np.float32)
    gradients = ours(*xs).gradient(*xs, gradient=Tensor(weights))
    Tensor.realize(*gradients)
    for pair in zip(gradients, torch.autograd.grad(expected, ts, torch.tensor(weights))):
        close(*pair)


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_over_a_cache_of_symbolic_length(seed):
    rng = random.Random(seed)
    heads, chunk, context, width = size(rng, 4), size(rng, 130), size(rng, 300) + 130, size(rng, 70)
    q, k, v = (torch.randn(heads, context, width, generator=torch.manual_seed(i)) for i in range(3))
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    queries, keys, values = (Tensor(x.numpy()) for x in (q, k, v))

    @TinyJit
    def attend(start, count):
        stop, positions = start + count, Tensor.arange(context)
        visible = positions[:stop] <= positions[start:stop].unsqueeze(1)
        return queries[:, start:stop].scaled_dot_product_attention(
            keys[:, :stop], values[:, :stop], visible
        )

    for count in (1, chunk, rng.randint(1, chunk), rng.randint(1, chunk)):
        start = rng.randint(0, context - count)
        bound = (
            Variable("start", 0, context - 1).bind(start),
            Variable("count", 1, chunk).bind(count),
        )
        close(attend(*bound), expected[:, start : start + count])
