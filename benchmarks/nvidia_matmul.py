"""What the compiled code of a 4096^3 bfloat16 matmul is like on NVIDIA, beside tinygrad's.

It needs no GPU. Registers and spills come from ptxas, and the main loop from nvdisasm. Bank
conflicts come from running one block on the simulator, whose results are checked against NumPy.

Usage: nvidia_matmul.py [ARCH ...]
"""

from __future__ import annotations

import importlib.metadata
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from report import is_installed
from tinygrad_nv.compiler import Code, tools
from tinygrad_nv.simulator.ptx import AddressSpace, Module

from tinycore import Tensor
from tinycore.backend import Program, hookimpl
from tinycore.runtime.plugins import manager

SIZE = 4096
UNWRITTEN = 0xFFFF


class Kernel(NamedTuple):
    ptx: str
    block: tuple[int, int, int]
    shared_bytes: int


class Figures(NamedTuple):
    registers: int
    spilled_bytes: int
    bank_conflicts: int
    narrowest_load_bits: int
    mma_in_loop: int
    loaded_bytes_in_loop: int
    mma_per_kib: float


class Launches:
    last: Program

    @hookimpl
    def tinycore_on_launch(self, program: Program) -> None:
        self.last = program


def ours(arch: str, launches: Launches) -> Kernel:
    x = Tensor.ones(SIZE, SIZE, dtype="bfloat16", device=f"NULL+NV::{arch}")
    a, b = x.contiguous().realize(), (x + 1).contiguous().realize()
    (a @ b).realize()
    program = launches.last
    return Kernel(
        Code.unpack(program.binary).ptx, (program.workgroup[0], 1, 1), program.shared_bytes
    )


def tinygrads(arch: str) -> Kernel:
    """Its CUDA C++, as DEBUG=4 prints it. Comments there give the size of the block."""
    toolkit = Path(
        str(importlib.metadata.distribution("nvidia-cuda-nvrtc").locate_file("nvidia/cu13"))
    )
    settings = {"DEV": f"NULL:CUDA:{arch}", "DEBUG": "4", "CUDA_PATH": str(toolkit)}
    settings |= {"NVRTC_PATH": str(toolkit / "lib/libnvrtc.so.13")}
    settings |= {"LD_LIBRARY_PATH": str(toolkit / "lib")}
    command = [sys.executable, Path(__file__).parent / "peers/tinygrad_matmul.py", str(SIZE)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    found = re.search(r"^typedef .*__global__.*?^}$", done.stdout, re.S | re.M)
    if found is None:
        sys.exit(f"tinygrad printed no kernel:\n{done.stderr}")
    sizes = dict(re.findall(r"threadIdx\.(\w); /\* (\d+)", found[0]))
    x, y, z = (int(sizes.get(axis, 1)) for axis in "xyz")
    return Kernel(tools.nvcc(found[0], arch), (x, y, z), 0)


def main_loop(listing: str) -> str:
    """Of the stretches from a label to a branch back to it, the one with the most HMMA."""
    loops = re.findall(r"^(?=(\.L_x_\d+):(.*BRA[^\n]*`\(\1\)))", listing, re.S | re.M)
    return max((body for _, body in loops), key=lambda body: body.count("HMMA"))


def bank_conflicts(kernel: Kernel, a: np.ndarray, b: np.ndarray) -> int:
    memory, out = AddressSpace(), np.full((SIZE, SIZE), UNWRITTEN, np.uint16)
    addresses = [number << 32 for number in (1, 2, 3)]
    for address, array in zip(
        addresses, [out, *((x.view("u4") >> 16).astype("u2") for x in (a, b))]
    ):
        memory.map(address, array)
    (entry,) = Module(kernel.ptx).kernels.values()
    parameters = struct.pack("3Q", *addresses)
    counts = entry.launch(
        memory, (1, 1, 1), kernel.block, parameters, kernel.shared_bytes, profile=True
    )
    rows, columns = (np.unique(x) for x in np.nonzero(out != UNWRITTEN))
    got = (out[np.ix_(rows, columns)].astype("u4") << 16).view("f4")
    if not got.size or not np.allclose(got, a[rows] @ b[:, columns], rtol=2**-8, atol=0):
        sys.exit(f"wrong product from {entry.name}")
    return counts.bank_conflicts


def measure(kernel: Kernel, arch: str, a: np.ndarray, b: np.ndarray) -> Figures:
    cubin, needs = tools.assemble_with_report(kernel.ptx, arch)
    loop = main_loop(tools.machine_code(cubin))
    loads = re.findall(r"\bLDG(?:STS)?(\.\S+)", loop)
    bits = [int((re.findall(r"\.[US]?(8|16|64|128)\b", load) or [32])[0]) for load in loads]
    products, loaded = loop.count("HMMA"), 32 * sum(bits) // 8
    return Figures(
        needs.registers,
        needs.spill_store_bytes,
        bank_conflicts(kernel, a, b),
        min(bits),
        products,
        loaded,
        round(1024 * products / loaded, 2),
    )


def main(architectures: list[str]) -> None:
    manager.register(launches := Launches())
    a, b = np.random.default_rng(0).integers(-4, 5, (2, SIZE, SIZE), np.int8).astype(np.float32)
    has_peer, missed = is_installed("tinygrad"), []
    for arch in architectures:
        columns = {"tinycore": measure(ours(arch, launches), arch, a, b)}
        if has_peer:
            columns["tinygrad"] = measure(tinygrads(arch), arch, a, b)
        print(f"{arch:<24}", *(f"{name:>10}" for name in columns))
        for field, *values in zip(Figures._fields, *columns.values()):
            print(f"  {field.replace('_', ' '):<22}", *(f"{value:>10}" for value in values))
        own = columns["tinycore"]
        met = not own.spilled_bytes and not own.bank_conflicts and own.narrowest_load_bits == 128
        if has_peer:
            ratio = own.mma_per_kib / columns["tinygrad"].mma_per_kib
            print(f"  {ratio:.2f} times tinygrad's mma per byte, for each warp in the main loop")
            met &= ratio >= 2
        missed += [arch] * (not met)
    if missed:
        sys.exit(f"a target is missed on {', '.join(missed)}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["sm_80", "sm_90", "sm_120"])
