"""The tile language's matmul and flash attention against the built-in ops."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from timing import race

from tinycore import Device, Tensor, TinyJit
from tinycore_tiles.examples.attention import attention
from tinycore_tiles.examples.matmul import matmul


def compare(name: str, shapes: list[tuple[int, ...]], *functions: Callable[..., Tensor]) -> None:
    generator = np.random.default_rng(0)
    tensors = [Tensor(generator.standard_normal(shape, np.float32)) for shape in shapes]
    tiled, built_in = map(TinyJit, functions)
    for _ in range(3):
        np.testing.assert_allclose(tiled(*tensors).numpy(), built_in(*tensors).numpy(), atol=2e-3)
    wait = Device.default.synchronize
    seconds = race(
        {"tiles": lambda: (tiled(*tensors), wait()), "own": lambda: (built_in(*tensors), wait())}
    )
    ours, theirs = seconds["tiles"], seconds["own"]
    print(f"{name:<28}{ours * 1e3:9.2f}{theirs * 1e3:12.2f}{theirs / ours:7.2f}", flush=True)


def main() -> None:
    print(f"{'on ' + Device.DEFAULT:<28}{'tiles ms':>9}{'built-in ms':>12}{'ratio':>7}")
    for m, k, n in [(512,) * 3, (1024,) * 3, (1021,) * 3, (700, 1500, 900)]:
        compare(f"matmul {m}×{k}×{n}", [(m, k), (k, n)], matmul, Tensor.matmul)
    compare(
        "attention 12×1024×64", [(12, 1024, 64)] * 3, attention, Tensor.scaled_dot_product_attention
    )


if __name__ == "__main__":
    main()
