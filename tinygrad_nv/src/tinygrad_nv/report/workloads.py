"""What is timed. The arrays are many times larger than a GPU's cache."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tinycore import Tensor, TinyJit
from tinygrad_nv.report.gpt2 import decode_step
from tinygrad_nv.report.speed import Bench, Race

Workload = Callable[[Bench], Race]


def _race(
    ours: Callable[..., Tensor],
    theirs: Callable[..., Any],
    pairs: list[tuple[Tensor, Any]],
    **facts: Any,
) -> Race:
    tensors, twins = zip(*pairs)
    jitted = TinyJit(lambda *inputs: ours(*inputs).realize())
    shape = f"{'x'.join(map(str, tensors[0].shape))} {tensors[0].dtype.name}"
    return Race(lambda: jitted(*tensors), lambda: theirs(*twins), shape, **facts)


def _streaming(function: Callable[..., Any], inputs: int, outputs: int, bench: Bench) -> Race:
    """`function` is spelt alike in both libraries, and moves so many whole arrays."""
    rows, columns = (64, 256) if bench.quick else (32768, 4096)
    pairs = [bench.random(rows, columns) for _ in range(inputs)]
    nbytes = 4 * rows * columns * (inputs + outputs)
    return _race(function, function, pairs, nbytes=nbytes, tolerance=1e-3, target="bandwidth")


def _matmul(size: int, dtype: str, bench: Bench) -> Race:
    size = size // 64 if bench.quick else size
    pairs = [bench.random(size, size, dtype=dtype) for _ in range(2)]
    facts = {"tolerance": 1e-2, "target": "cublas"} if dtype == "bfloat16" else {}
    return _race(Tensor.matmul, lambda a, b: a @ b, pairs, flops=2 * size**3, **facts)


def _attention(bench: Bench) -> Race:
    batch, heads, length, width = shape = (1, 2, 64, 32) if bench.quick else (8, 16, 2048, 64)
    return _race(
        Tensor.scaled_dot_product_attention,
        lambda *x: bench.torch.nn.functional.scaled_dot_product_attention(*x),
        [bench.random(*shape, dtype="bfloat16") for _ in range(3)],
        flops=4 * batch * heads * length**2 * width,
        tolerance=3e-2,
    )


def _convolution(bench: Bench) -> Race:
    batch, channels, side = (1, 16, 8) if bench.quick else (64, 128, 56)
    shapes = (batch, channels, side, side), (channels, channels, 3, 3)
    return _race(
        lambda x, weight: x.conv2d(weight, padding=1),
        lambda x, weight: bench.torch.nn.functional.conv2d(x, weight, padding=1),
        [bench.random(*shape, dtype="float16") for shape in shapes],
        flops=18 * batch * channels**2 * side**2,
        tolerance=1e-2,
    )


WORKLOADS: dict[str, Workload] = {
    "add": functools.partial(_streaming, lambda a, b: a + b, 2, 1),
    "relu": functools.partial(_streaming, lambda x: x.relu(), 1, 1),
    "sum": functools.partial(_streaming, lambda x: x.sum(), 1, 0),
    "sum of rows": functools.partial(_streaming, lambda x: x.sum(1), 1, 0),
    "sum of columns": functools.partial(_streaming, lambda x: x.sum(0), 1, 0),
    "softmax": functools.partial(_streaming, lambda x: x.softmax(1), 1, 1),
    "matmul": functools.partial(_matmul, 4096, "bfloat16"),
    "larger matmul": functools.partial(_matmul, 8192, "bfloat16"),
    "GPT-2 decode step": functools.partial(decode_step, True),
    "GPT-2, steps queued": functools.partial(decode_step, False),
    "matmul in float32": functools.partial(_matmul, 4096, "float32"),
    "attention": _attention,
    "3x3 convolution": _convolution,
}
