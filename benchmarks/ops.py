"""The op suite: each op against the best of PyTorch eager, `torch.compile` and NumPy.

usage: python benchmarks/ops.py [--no-compile] [WORD ...]   (only the ops whose name has a WORD)
"""

import argparse
import math
import os
import shutil
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from roofline import measure_roofline
from timing import race

from tinycore import GlobalCounters, Tensor, TinyJit

Function = Callable[..., Any]


class Op(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    ours: Function
    torch: Function | None = None  # the same as ours if None
    numpy: Function | None = None


def matmul(name: str, *shapes: tuple[int, ...]) -> Op:
    return Op(name, list(shapes), lambda a, b: a @ b, numpy=np.matmul)


def conv(name: str, x: tuple[int, ...], w: tuple[int, ...], **settings: int) -> Op:
    return Op(
        name, [x, w], lambda x, w: x.conv2d(w, **settings), lambda x, w: F.conv2d(x, w, **settings)
    )


def block(norm: Function, attention: Function, gelu: Function) -> Function:
    def forward(x: Any, qkv: Any, out: Any, up: Any, down: Any) -> Any:
        batch, length, width = x.shape
        heads = (norm(x) @ qkv / 16).reshape(batch, length, 3, 8, -1).permute(2, 0, 3, 1, 4)
        mixed = attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + mixed.transpose(1, 2).reshape(batch, length, width) @ out / 16
        return x + gelu(norm(x) @ up / 16) @ down / 32

    return forward


def method(name: str) -> Function:
    """Looked up on the tensor, so that it serves any library with tinygrad's API."""
    return lambda x, *others, **settings: getattr(x, name)(*others, **settings)


def torch_gelu(x: torch.Tensor) -> torch.Tensor:
    return F.gelu(x, approximate="tanh")


def torch_norm(x: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:])


OPS = [
    matmul("matmul 1024", (1024, 1024), (1024, 1024)),
    matmul("matmul 1021", (1021, 1021), (1021, 1021)),
    matmul("matmul 256", (256, 256), (256, 256)),
    matmul("matmul skinny", (16, 2048), (2048, 2048)),
    matmul("matmul tall", (8192, 64), (64, 64)),
    matmul("matmul batched", (64, 96, 64), (64, 64, 96)),
    Op(
        "matmul x @ w.T",
        [(256, 768), (3072, 768)],
        lambda x, w: x @ w.T,
        numpy=lambda x, w: x @ w.T,
    ),
    matmul("matrix-vector", (4096, 4096), (4096,)),
    matmul("vector-matrix", (4096,), (4096, 4096)),
    conv("conv 3x3", (4, 64, 56, 56), (64, 64, 3, 3), padding=1),
    conv("conv 3x3 deep", (4, 256, 14, 14), (256, 256, 3, 3), padding=1),
    conv("conv 1x1", (4, 256, 28, 28), (128, 256, 1, 1)),
    conv("conv strided", (4, 64, 56, 56), (128, 64, 3, 3), padding=1, stride=2),
    conv("conv depthwise", (4, 128, 56, 56), (128, 1, 3, 3), padding=1, groups=128),
    Op("softmax", [(4096, 1000)], lambda x: x.softmax(-1)),
    Op(
        "layer norm",
        [(4096, 768), (768,), (768,)],
        lambda x, w, b: x.layernorm() * w + b,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    ),
    Op(
        "elementwise with GELU",
        [(2048, 1024), (2048, 1024), (1024,)],
        lambda x, y, b: (x * y + b).gelu() + x,
        lambda x, y, b: torch_gelu(x * y + b) + x,
    ),
    Op("sum of rows", [(2048, 2048)], lambda x: x.sum(1), numpy=lambda x: x.sum(1)),
    Op("sum of columns", [(2048, 2048)], lambda x: x.sum(0), numpy=lambda x: x.sum(0)),
    Op("sum of all", [(2048, 2048)], lambda x: x.sum(), numpy=np.sum),
    Op("transpose", [(2048, 2048)], lambda x: x.T.contiguous(), numpy=lambda x: x.T.copy()),
    Op(
        "causal attention",
        [(1, 12, 512, 64)] * 3,
        lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    ),
    Op(
        "transformer block",
        [(4, 128, 512), (512, 1536), (512, 512), (512, 2048), (2048, 512)],
        block(*map(method, ("layernorm", "scaled_dot_product_attention", "gelu"))),
        block(torch_norm, F.scaled_dot_product_attention, torch_gelu),
    ),
]


def contestants(op: Op, compiled: bool) -> dict[str, Callable[[], Any]]:
    generator = np.random.default_rng(0)
    arrays = [generator.standard_normal(shape, np.float32) for shape in op.shapes]
    ours, theirs = [Tensor(x) for x in arrays], [torch.tensor(x) for x in arrays]
    jitted, eager = TinyJit(op.ours), op.torch or op.ours
    found: dict[str, Callable[[], Any]] = {
        "tinycore": lambda: jitted(*ours),
        "eager": lambda: eager(*theirs),
    }
    if compiled:
        inductor = torch.compile(eager, dynamic=False)
        found["compile"] = lambda: inductor(*theirs)
    if (numpy := op.numpy) is not None:
        found["numpy"] = lambda: numpy(*arrays)
    expected = found["eager"]().numpy()
    for _ in range(3):
        result = found["tinycore"]().numpy()
        np.testing.assert_allclose(
            result, expected, atol=1e-4 * np.abs(expected).max(), err_msg=op.name
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    arguments = parser.parse_args()
    if not arguments.no_compile and not shutil.which(os.environ.get("CXX", "g++")):
        print("skipped torch.compile: it needs g++")
        arguments.no_compile = True
    roofline = measure_roofline()
    print(roofline)
    print(f"{'op':<24}{'ms':>8}  {'best peer':<10}{'ms':>8}{'ratio':>7}{'roofline':>10}")
    ratios = {}
    torch.set_grad_enabled(False)
    for op in OPS:
        if arguments.words and not any(word in op.name for word in arguments.words):
            continue
        torch.compiler.reset()
        calls = contestants(op, not arguments.no_compile)
        GlobalCounters.reset()
        calls["tinycore"]()
        least = roofline.seconds(GlobalCounters.global_ops, GlobalCounters.global_mem)
        seconds = race(calls)
        ours = seconds.pop("tinycore")
        peer = min(seconds, key=seconds.__getitem__)
        ratios[op.name] = seconds[peer] / ours
        print(
            f"{op.name:<24}{ours * 1e3:8.2f}  {peer:<10}{seconds[peer] * 1e3:8.2f}"
            f"{ratios[op.name]:7.2f}{least / ours:10.0%}",
            flush=True,
        )
    worst = min(ratios, key=ratios.__getitem__, default="")
    mean = statistics.geometric_mean(ratios.values()) if ratios else math.nan
    print(f"geometric mean {mean:.2f}; lowest {ratios.get(worst, math.nan):.2f} ({worst})")


if __name__ == "__main__":
    main()
