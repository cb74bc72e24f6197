"""Times the network in one mode: `python -m tinygrad_qcom.report.network DEVICE MODE FILE`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

import numpy as np

from tinycore import Context, GlobalCounters, Tensor, TinyJit
from tinycore.testing import mobilenet

MODES = {
    "buffers": ({"IMAGE": 0, "FLOAT16": 0}, 1e-4),
    "IMAGE=1": ({"IMAGE": 1, "FLOAT16": 0}, 1e-4),
    "IMAGE=1 FLOAT16=1": ({"IMAGE": 1, "FLOAT16": 1}, 3e-2),
}
"""Each one's options, and the error that it may have as a share of the largest logit."""
_WARM_FRAMES = 4  # to capture, and then to bind the queue


def _network(device: str, quick: bool) -> Callable[[Tensor], Tensor]:
    return mobilenet(lambda x: Tensor(x, device=device).realize(), 0.25 if quick else 1.0)


def _frame(number: int, quick: bool) -> np.ndarray:
    side = 16 if quick else 224
    return np.random.default_rng(number).standard_normal((1, 3, side, side), np.float32)


def logits_on(device: str, quick: bool) -> np.ndarray:
    """Of frame 0, which `measure` runs last."""
    with Context(**MODES["buffers"][0]):
        return _network(device, quick)(Tensor(_frame(0, quick), device=device)).numpy()


def measure(device: str, mode: str, path: str, quick: bool) -> None:
    seconds = []
    with Context(**MODES[mode][0]):
        step = TinyJit(_network(device, quick))
        for number in reversed(range(_WARM_FRAMES + (1 if quick else 100))):
            frame, kernels = _frame(number, quick), GlobalCounters.kernel_count
            start = time.perf_counter()
            logits = step(Tensor(frame, device=device)).numpy()
            seconds.append(time.perf_counter() - start)
    kernels = GlobalCounters.kernel_count - kernels
    np.savez(path, logits=logits, seconds=seconds[_WARM_FRAMES:], kernels=kernels)


if __name__ == "__main__":
    measure(sys.argv[1], sys.argv[2], sys.argv[3], "--quick" in sys.argv[4:])
