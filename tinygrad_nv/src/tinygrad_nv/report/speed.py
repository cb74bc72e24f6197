"""Times one workload beside PyTorch, after checking that the two agree."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinycore import Device, Tensor, dtypes
from tinycore.backend import DeviceSpec

_H100_BYTES_PER_SECOND = 3.0e12
_ROUNDS, _ROUND_SECONDS = 5, 0.05


class Race(NamedTuple):
    """Each side queues one run, and returns its result."""

    ours: Callable[[], Tensor]
    theirs: Callable[[], Any]
    shape: str
    tolerance: float = 1e-4
    """As a share of the largest result."""
    nbytes: int = 0
    flops: int = 0
    target: str = ""
    """Which of the H100's targets holds for it: "bandwidth", "cublas" or "latency"."""


def _peer(spec: DeviceSpec) -> tuple[Any, str]:
    """PyTorch and its device; or None, and why."""
    try:
        import torch
    except ImportError:
        return None, "PyTorch is not installed"
    if spec.interface.startswith("SIM"):
        return torch, "cpu"
    if not torch.cuda.is_available():
        return None, "this PyTorch has no CUDA"
    torch.backends.cudnn.allow_tf32 = False  # as tinycore has it
    return torch, f"cuda:{spec.index}"


def _seconds_per_run(run: Callable[[], object], wait: Callable[[], None], count: int) -> float:
    wait()
    started = time.perf_counter()
    for _ in range(count):
        run()
    wait()
    return (time.perf_counter() - started) / count


class Bench:
    def __init__(self, device: str, quick: bool) -> None:
        self.quick, self._device = quick, Device[device]
        self.torch, self._peer_device = _peer(DeviceSpec.parse(device))
        self._random = np.random.default_rng(0)

    def random(self, *shape: int, dtype: str = "float32", scale: float = 1) -> tuple[Tensor, Any]:
        """The same values, from -`scale` to `scale`, for both sides."""
        values = self._random.random(shape, np.float32)
        values -= 0.5
        values *= 2 * scale
        ours = Tensor(values).cast(getattr(dtypes, dtype)).realize()
        if self.torch is None:
            return ours, None
        return ours, self.torch.from_numpy(values).to(self._peer_device, getattr(self.torch, dtype))

    def _wait(self) -> None:
        self._device.synchronize()
        if self._peer_device.startswith("cuda"):
            self.torch.cuda.synchronize(self._peer_device)

    def _best(self, runs: list[Callable[[], object]]) -> list[float]:
        """The host's clock, over many runs queued back to back. The sides take turns."""
        best = [_seconds_per_run(run, self._wait, 1) for run in runs]
        for _ in range(0 if self.quick else _ROUNDS):
            for side, run in enumerate(runs):
                count = max(3, int(_ROUND_SECONDS / best[side]))
                best[side] = min(best[side], _seconds_per_run(run, self._wait, count))
        return best

    def _check(self, race: Race) -> None:
        for _ in range(4):  # TinyJit runs it, captures it, and then replays it
            ours, theirs = race.ours(), self.torch and race.theirs()
        if self.torch:
            got, expected = ours.float().numpy(), theirs.float().cpu().numpy()
            error = np.abs(got - expected).max() / np.abs(expected).max()
            if got.shape != expected.shape or not error <= race.tolerance:
                raise ValueError(f"the result differs from PyTorch's by {error:.2g} of its largest")

    def run(self, workload: Callable[[Bench], Race]) -> str:
        gc.collect()
        if self._peer_device.startswith("cuda"):
            self.torch.cuda.empty_cache()
        race = workload(self)
        self._check(race)
        seconds, *peer = self._best([race.ours, race.theirs] if self.torch else [race.ours])
        line = f"{race.shape:<26} {seconds * 1e6:9.1f} us"
        if race.nbytes:
            line += f" {race.nbytes / seconds / 1e9:7.0f} GB/s   "
        else:
            line += f" {race.flops / seconds / 1e12:7.1f} TFLOP/s" if race.flops else " " * 16
        if peer:
            line += f"  PyTorch {peer[0] * 1e6:9.1f} us  {peer[0] / seconds:5.2f}x"
        else:
            line += f"  unchecked: {self._peer_device}"
        return line + self._verdict(race, seconds, peer[0] if peer else 0)

    def _verdict(self, race: Race, seconds: float, peer_seconds: float) -> str:
        if not race.target or (race.target == "cublas" and not peer_seconds):
            return ""
        goal, is_met = {
            "bandwidth": (
                "85% of 3.0 TB/s",
                race.nbytes / seconds >= 0.85 * _H100_BYTES_PER_SECOND,
            ),
            "cublas": ("0.7x cuBLAS", peer_seconds / seconds >= 0.7),
            "latency": ("under 1 ms", seconds < 1e-3),
        }[race.target]
        name = self._device.description  # type: ignore[attr-defined]
        applies = "H100" in name and "simulated" not in name and not self.quick
        return f"  [H100 target: {goal}{(', met' if is_met else ', MISSED') * applies}]"
