"""Start to first result: an exported ResNet-50 against the same model with no compiled kernels.

Each is a new process, timed with and without its imports; both read their weights from a file.
The exit status is 1 if the results differ; a missed goal is only reported.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
from report import report

from tinycore import Tensor, load_jit, nn, save_jit

ROUNDS = 3


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[Any]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm(outputs)]


class ResNet50:
    def __init__(self) -> None:
        self.stem, self.blocks, inputs = convolution(3, 64, 7, 2), [], 64
        for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for number in range(count):
                stride = 2 if number == 0 and width > 64 else 1
                main = [*convolution(inputs, width, 1), Tensor.relu]
                main += [*convolution(width, width, 3, stride), Tensor.relu]
                side = [] if number else convolution(inputs, 4 * width, 1, stride)
                self.blocks.append((main + convolution(width, 4 * width, 1), side))
                inputs = 4 * width
        self.classes = nn.Linear(inputs, 1000)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.sequential(self.stem).relu().max_pool2d((3, 3), stride=2, padding=1)
        for main, side in self.blocks:
            x = (x.sequential(main) + x.sequential(side)).relu()
        return self.classes(x.mean((2, 3)))


def child(what: str) -> None:
    """Prints the seconds from the end of the imports to the result."""
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    started = time.perf_counter()
    model: Any = load_jit("model.tcjit") if what == "exported" else ResNet50()
    if what == "write":
        nn.state.safe_save(nn.state.get_state_dict(model), "model.safetensors")
        save_jit(model, "model.tcjit", Tensor(image))
    elif what == "cold":
        nn.state.load_state_dict(model, nn.state.safe_load("model.safetensors"))
    np.save(what, model(Tensor(image)).numpy())
    print(time.perf_counter() - started)


def seconds_of(what: str, folder: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {"DEV": "CPU", **os.environ, "TINYCORE_CACHE": cache}
        started = time.perf_counter()
        command = [sys.executable, os.path.abspath(__file__), what]
        output = subprocess.check_output(command, cwd=folder, env=environment)
        return float(output), time.perf_counter() - started


def main() -> None:
    kinds = "exported", "cold"
    with tempfile.TemporaryDirectory() as folder:
        seconds_of("write", folder)
        rounds = [[seconds_of(what, folder) for what in kinds] for _ in range(ROUNDS)]
        ours, theirs = (np.load(f"{folder}/{what}.npy") for what in kinds)
    if not np.allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max()):
        sys.exit("the exported model gives another result")
    for name, (exported, cold) in zip(("after imports", "whole process"), np.median(rounds, 0).T):
        report(f"first result, {name}", exported, "cold", cold, "s", "(goal: at most 0.10)")


if __name__ == "__main__":
    child(sys.argv[1]) if sys.argv[1:] else main()
