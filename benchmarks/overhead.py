"""What a call costs besides its arithmetic: a replay of tiny kernels, and a new op."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import numpy as np
import torch
from timing import race

from tinycore import GlobalCounters, Tensor, TinyJit

KERNELS = 100
# One op is run first, so that loading the library and its compiler is not counted.
FIRST_CALLS = """
import importlib, json, sys, time
import numpy as np
Tensor = importlib.import_module(sys.argv[1]).Tensor
def data(*shape):
    return Tensor(np.random.default_rng(0).standard_normal(shape, np.float32)).realize()
(data(3) + 1).numpy()
ops = {
    "elementwise": (lambda a, b: (a * b + 1).gelu(), data(100, 70), data(100, 70)),
    "sum": (lambda a: a.sum(1), data(100, 700)),
    "softmax": (lambda a: a.softmax(), data(100, 300)),
    "matmul": (lambda a, b: a @ b, data(96, 128), data(128, 160)),
    "conv": (lambda a, b: a.conv2d(b, padding=1), data(1, 8, 28, 28), data(16, 8, 3, 3)),
}
found = {}
for name, (op, *inputs) in ops.items():
    started = time.perf_counter()
    result = op(*inputs).numpy()
    found[name] = time.perf_counter() - started, float(np.abs(result).sum())
print(json.dumps(found))
"""


def replay() -> None:
    def chain(x, step, finish):
        for _ in range(KERNELS // 2):
            x = finish(finish(x + step) * step)
        return x

    data = np.linspace(0.1, 0.9, 16, dtype=np.float32)
    ours, theirs = Tensor(data), torch.tensor(data)
    jitted = TinyJit(lambda x: chain(x, x, Tensor.realize))

    def eager():
        x = theirs
        for _ in range(KERNELS // 2):
            x = (x + theirs) * theirs
        return x

    for _ in range(3):
        GlobalCounters.reset()
        np.testing.assert_allclose(jitted(ours).numpy(), eager().numpy(), rtol=1e-6)
        assert GlobalCounters.kernel_count == KERNELS
    seconds = race({"ours": lambda: jitted(ours), "theirs": eager})
    print(
        f"replay of {KERNELS} tiny kernels   tinycore {seconds['ours'] * 1e6:.1f} us   PyTorch "
        f"{seconds['theirs'] * 1e6:.1f} us   {seconds['theirs'] / seconds['ours']:.1f}x its speed"
    )


def cold_run(library: str) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"DEV": "CPU", "TINYCORE_CACHE": folder, "CACHEDB": f"{folder}/cache.db"}
        command = [sys.executable, "-c", FIRST_CALLS, library]
        return json.loads(subprocess.check_output(command, env=os.environ | settings, cwd=folder))


def first_calls() -> None:
    if find_spec("tinygrad") is None or shutil.which("clang") is None:
        print("first call of a new op: skipped, for it needs tinygrad and clang")
        return
    runs = [(cold_run("tinycore"), cold_run("tinygrad")) for _ in range(5)]
    ratios = []
    for name in runs[0][0]:
        ours, theirs = (statistics.median(run[side][name][0] for run in runs) for side in (0, 1))
        np.testing.assert_allclose(runs[0][0][name][1], runs[0][1][name][1], rtol=1e-4)
        ratios.append(theirs / ours)
        print(
            f"first call of {name:<12} tinycore {ours * 1e3:6.1f} ms   tinygrad "
            f"{theirs * 1e3:6.1f} ms   {ratios[-1]:.1f}x as fast"
        )
    print(f"first calls, geometric mean: {statistics.geometric_mean(ratios):.1f}x as fast")


if __name__ == "__main__":
    replay()
    first_calls()
