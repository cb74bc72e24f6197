"""The op suite on the first OpenCL device, against tinygrad's `DEV=CL`. Both sides use their JIT.

usage: python benchmarks/opencl_ops.py [--arch gpu|cpu] [--rounds N] [WORD ...]
"""

import argparse
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from ops import OPS, Op
from report import is_installed
from timing import race

import tinycore


def contestant(
    library: ModuleType, device: str, op: Op, arrays: list[np.ndarray], expected: np.ndarray
) -> Callable[[], None]:
    """A call that runs `op` and waits for it. Its result is checked, up to the first replay."""
    inputs = [library.Tensor(x, device=device).realize() for x in arrays]
    jitted = library.TinyJit(lambda *tensors: op.ours(*tensors).realize())
    for _ in range(3):
        np.testing.assert_allclose(
            jitted(*inputs).numpy(),
            expected,
            atol=1e-4 * np.abs(expected).max(),
            err_msg=f"{op.name} in {library.__name__}",
        )

    def call() -> None:
        jitted(*inputs)
        library.Device[device].synchronize()

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the ops whose name has one of these")
    parser.add_argument("--arch", default="", help="the kind of code that tinycore generates")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not is_installed("tinygrad"):
        return
    if "CL" not in tinycore.Device.get_available_devices():
        print("skipped: needs tinycore_opencl and an OpenCL driver, such as pocl-opencl-icd")
        return
    import pyopencl

    # tinygrad needs an OpenCL loader, and the one in pyopencl's wheel may be the only one.
    for loader in Path(pyopencl.__file__).parent.glob(".libs/libOpenCL*"):
        os.environ.setdefault("OPENCL_PATH", str(loader))
    import tinygrad

    print(f"{'op':<24}{'tinycore ms':>12}{'tinygrad ms':>12}{'ratio':>7}")
    ratios = {}
    for op in OPS:
        if arguments.words and not any(word in op.name for word in arguments.words):
            continue
        generator = np.random.default_rng(0)
        arrays = [generator.standard_normal(shape, np.float32) for shape in op.shapes]
        expected = (op.torch or op.ours)(*map(torch.tensor, arrays)).numpy()
        calls = {
            "ours": contestant(tinycore, f"CL::{arguments.arch}", op, arrays, expected),
            "theirs": contestant(tinygrad, "CL", op, arrays, expected),
        }
        ours, theirs = race(calls, arguments.rounds).values()
        ratios[op.name] = theirs / ours
        print(
            f"{op.name:<24}{ours * 1e3:12.2f}{theirs * 1e3:12.2f}{theirs / ours:7.2f}", flush=True
        )
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        print(f"geometric mean {mean:.2f}; lowest {ratios[worst]:.2f} ({worst})")


if __name__ == "__main__":
    main()
