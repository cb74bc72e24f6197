"""`python -m tinygrad_nv.report.worker DEVICE quick|full ITEM...` prints a line for each item."""

from __future__ import annotations

import json
import platform
import sys
import traceback
from importlib import metadata
from typing import NamedTuple

from tinycore import Context, Device, Tensor
from tinycore.backend import DeviceError
from tinycore.testing import check_device
from tinygrad_nv.report.speed import Bench
from tinygrad_nv.report.workloads import WORKLOADS

MARK = "result 1 "
SPEED_ITEMS = tuple(WORKLOADS)


class Result(NamedTuple):
    name: str
    status: str
    detail: str


def _describe(device: str) -> str:
    total = (Tensor([1.0, 2.0, 3.0]) * 2).sum().item()
    if total != 12:
        raise DeviceError(f"{device} takes 2 * (1 + 2 + 3) for {total}")
    packages = [f"{x} {metadata.version(x)}" for x in ("numpy", "llvmlite", "cuda-bindings")]
    hardware = Device[device].description  # type: ignore[attr-defined]
    return f"{device}: {hardware}; Python {platform.python_version()}, {', '.join(packages)}"


def _run(name: str, device: str, quick: bool) -> Result:
    try:
        if name == "device":
            return Result(name, "passed", _describe(device))
        if name in WORKLOADS:
            return Result(name, "passed", Bench(device, quick).run(WORKLOADS[name]))
        found = next(x for x in check_device(device, quick, name) if x.name == name)
        return Result(name, found.status, found.detail)
    except (DeviceError, MemoryError) as error:
        return Result(name, "failed", str(error))
    except Exception as error:
        return Result(name, "failed", "".join(traceback.format_exception(error, limit=-4)))


def main(device: str, size: str, *names: str) -> None:
    with Context(DEV=device):
        for name in names:
            result = _run(name, device, size == "quick")
            print(f"\n{MARK}{json.dumps(result)}", flush=True)
            if result.status == "failed":  # the GPU may be of no more use to this process
                return


if __name__ == "__main__":
    main(*sys.argv[1:])
