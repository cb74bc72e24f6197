"""One side of the benchmark: `python -m tinygrad_amd.report.workloads SIDE DEVICE SIZE FOLDER`.

Each side has a process, since /dev/kfd gives a GPU's address space to only one runtime in each.
A workload leaves FOLDER/SIDE-NUMBER.npz, with its time and a sample of its result.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tinycore import Device, Tensor, TinyJit, dtypes
from tinycore.backend import DeviceSpec

Shapes = list[tuple[int, ...]]
_SAMPLES, _ROUND_SECONDS = 4096, 0.2


class Workload(NamedTuple):
    name: str
    dtype: str
    full: Shapes
    quick: Shapes
    ours: Callable[..., Tensor]
    theirs: Callable[..., Any] | None = None
    """Given `torch.nn.functional` first. None if `ours` runs on PyTorch's tensors too."""


def _small_steps(x: Any) -> Any:
    for _ in range(50):
        x = x - x.mean()
    return x


_ROWS, _FEW_ROWS = (16384, 4096), (16, 128)
WORKLOADS = [
    Workload("add", "float32", [_ROWS] * 2, [_FEW_ROWS] * 2, lambda a, b: a + b),
    Workload("sum of rows", "float32", [_ROWS], [_FEW_ROWS], lambda x: x.sum(1)),
    Workload("softmax", "float32", [_ROWS], [_FEW_ROWS], lambda x: x.softmax(1)),
    Workload("matmul", "float16", [(4096, 4096)] * 2, [(64, 64)] * 2, lambda a, b: a @ b),
    Workload("matmul", "float32", [(2048, 2048)] * 2, [(32, 32)] * 2, lambda a, b: a @ b),
    Workload("matrix-vector", "float16", [_ROWS, (4096,)], [_FEW_ROWS, (128,)], lambda a, b: a @ b),
    Workload(
        "convolution",
        "float16",
        [(32, 128, 56, 56), (128, 128, 3, 3)],
        [(1, 16, 8, 8), (16, 16, 3, 3)],
        lambda x, weight: x.conv2d(weight, padding=1),
        lambda functions, x, weight: functions.conv2d(x, weight, padding=1),
    ),
    Workload(
        "attention",
        "float16",
        [(4, 16, 2048, 64)] * 3,
        [(1, 1, 32, 16)] * 3,
        Tensor.scaled_dot_product_attention,
        lambda functions, *parts: functions.scaled_dot_product_attention(*parts),
    ),
    Workload("50 small steps", "float32", [(1024,)], [(64,)], _small_steps),
]


class _Tinycore:
    def __init__(self, device: str) -> None:
        self._device, self.wait = device, Device[device].synchronize

    def prepare(self, workload: Workload, inputs: list[Any]) -> Callable[[], Any]:
        dtype = getattr(dtypes, workload.dtype)
        tensors = [Tensor(x, device=self._device).cast(dtype).realize() for x in inputs]
        step = TinyJit(lambda *given: workload.ours(*given).realize())
        return lambda: step(*tensors)

    def read(self, result: Any) -> Any:
        return result.float().numpy()


class _PyTorch:
    def __init__(self, device: str) -> None:
        try:
            import torch
        except ImportError:
            sys.exit("PyTorch is not installed")
        self._torch, spec = torch, DeviceSpec.parse(device)
        self._place = "cpu" if spec.interface == "SIM" else f"cuda:{spec.index}"
        if self._place != "cpu" and not (torch.version.hip and torch.cuda.is_available()):
            sys.exit(f"PyTorch {torch.__version__} finds no GPU through ROCm")
        name = "the CPU" if self._place == "cpu" else torch.cuda.get_device_name(self._place)
        print(f"PyTorch {torch.__version__} on {name}")

    def prepare(self, workload: Workload, inputs: list[Any]) -> Callable[[], Any]:
        torch, theirs = self._torch, workload.theirs
        given: list[Any] = [
            torch.from_numpy(x).to(self._place, getattr(torch, workload.dtype)) for x in inputs
        ]
        return lambda: theirs(torch.nn.functional, *given) if theirs else workload.ours(*given)

    def wait(self) -> None:
        if self._place != "cpu":
            self._torch.cuda.synchronize(self._place)

    def read(self, result: Any) -> Any:
        return result.float().cpu().numpy()


def measure(side: str, device: str, size: str, folder: str) -> None:
    library = _Tinycore(device) if side == "tinycore" else _PyTorch(device)
    for number, workload in enumerate(WORKLOADS):
        random = np.random.default_rng(number)
        inputs = [random.random(x, np.float32) - 0.5 for x in getattr(workload, size)]
        run = library.prepare(workload, inputs)
        for _ in range(3):  # the third is a replay
            result = run()
        values, best, count = library.read(result).ravel(), math.inf, 1
        for _ in range(1 if size == "quick" else 6):
            started = time.perf_counter()
            for _ in range(count):
                run()
            library.wait()
            best = min(best, (time.perf_counter() - started) / count)
            count = math.ceil(_ROUND_SECONDS / best)
        sample = values[random.integers(0, values.size, _SAMPLES)]
        np.savez(Path(folder, f"{side}-{number}"), seconds=best, sample=sample)


if __name__ == "__main__":
    measure(*sys.argv[1:])
