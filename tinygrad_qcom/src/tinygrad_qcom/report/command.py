"""Runs the kit and each timing in a process of its own, since a fault ends a process's context."""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tinycore import Device
from tinycore.backend import DeviceError, DeviceSpec
from tinygrad_qcom.report.network import MODES, logits_on


def verdict(result: Path, expected: np.ndarray, tolerance: float) -> tuple[bool, str]:
    """Whether the network gave the right logits, and its cells of the table."""
    if not result.exists():
        return False, "DID NOT RUN | | |"
    with np.load(result) as saved:
        error = np.abs(saved["logits"] - expected).max() / np.abs(expected).max()
        if not error <= tolerance:
            return False, f"WRONG by {error:.2g} | | |"
        times = 1000 * saved["seconds"]
        return (
            True,
            f"{error:.1e} | {saved['kernels']} | {np.median(times):.1f} | {times.max():.1f}",
        )


def _reference() -> str:
    try:
        Device["CPU"]
    except DeviceError:
        return "PYTHON"
    return "CPU"


def report(arguments: argparse.Namespace) -> int:
    name, quick = arguments.device, ["--quick"] * arguments.quick
    if DeviceSpec.parse(name).name != "QCOM":
        raise DeviceError(f"{name} is not an Adreno GPU; `tinycore check {name}` checks any device")
    print(f"# {name}, an Adreno {Device[name].compiler.target.arch[1:]}\n", flush=True)
    only = ["--only", arguments.checks] * bool(arguments.checks)
    kit = subprocess.run([sys.executable, "-m", "tinycore", "check", name, *quick, *only])
    all_well, reference = not kit.returncode, _reference()
    expected = logits_on(reference, arguments.quick)
    print(f"\nFrames from upload to logits, in milliseconds. Errors are against {reference}.\n")
    print("| Mode | Error | Kernels | Median | Slowest |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for number, (mode, (_, tolerance)) in enumerate(MODES.items()):
            result = Path(folder, f"{number}.npz")
            worker = [sys.executable, "-m", "tinygrad_qcom.report.network"]
            subprocess.run([*worker, name, mode, str(result), *quick])
            right, cells = verdict(result, expected, tolerance)
            all_well &= right
            print(f"| {mode} | {cells} |", flush=True)
    return int(not all_well)
