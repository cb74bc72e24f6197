"""What the machine code of a 4096^3 float16 matmul is like on AMD's chips, beside tinygrad's.

It needs no GPU, but LLVM 22's tools. Where the simulator has the chip, it runs one workgroup of
our kernel, whose results are checked against NumPy.

Usage: amd_matmul.py [ARCH ...]
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from report import is_installed
from tinygrad_amd.compiler.chips import CHIPS
from tinygrad_amd.compiler.code_object import read_code_object
from tinygrad_amd.compiler.tools import disassemble_object, llvm_tool
from tinygrad_amd.simulator.isa import SIMULATED, AddressSpace, Dispatch, Executor

from tinycore import Tensor
from tinycore.backend import DeviceError, Program, hookimpl
from tinycore.runtime.plugins import manager

SIZE = 4096
LOAD_BITS = {"ubyte": 8, "ushort": 16, "short": 16, "dword": 32}


class Figures(NamedTuple):
    vector_registers: int
    spill_instructions: int
    narrowest_load_bits: int
    matrix_instruction: str
    matrix_instructions_in_loop: int
    loaded_bytes_in_loop: int

    @property
    def per_kib(self) -> float:
        return 1024 * self.matrix_instructions_in_loop / self.loaded_bytes_in_loop


class Recorder(list[Program]):
    @hookimpl
    def tinycore_on_launch(self, program: Program) -> None:
        self.append(program)


def our_program(arch: str) -> Program:
    a, b = (Tensor.empty(SIZE, SIZE, dtype="half", device=f"NULL+AMD::{arch}") for _ in "ab")
    Tensor.realize(a, b)
    manager.register(launched := Recorder())
    (a @ b).realize()
    manager.unregister(launched)
    (program,) = launched
    return program


def tinygrads_listing(arch: str) -> str | None:
    """With DEBUG=7 it has llvm-objdump print its code. It compiles with the same LLVM."""
    tools = Path(llvm_tool("llvm-objdump")).resolve().parent
    settings = {"DEV": f"NULL:AMDLLVM:{arch}", "DEBUG": "7", "CACHELEVEL": "0"}
    settings["PATH"] = f"{tools}{os.pathsep}{os.environ['PATH']}"
    settings["LLVM_PATH"] = str(min(tools.parent.glob("lib/libLLVM*.so*"), default=""))
    script = Path(__file__).parent / "peers" / "tinygrad_matmul.py"
    command = [sys.executable, str(script), str(SIZE), "float16"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if "Disassembly of section" not in done.stdout:
        print(f"skipped tinygrad on {arch}, where it fails with: {done.stderr.strip()[-70:]}")
        return None
    return done.stdout.partition("Disassembly of section")[2]


def load_bits(mnemonic: str) -> int:
    if found := re.search(r"dwordx(\d)", mnemonic):
        return 32 * int(found[1])
    if found := re.search(r"_[bui](\d+)$", mnemonic):
        return int(found[1])
    return next(bits for word, bits in LOAD_BITS.items() if word in mnemonic)


def measure(listing: str, wave: int) -> Figures:
    """The main loop is the backward branch that spans the most matrix instructions."""
    found = re.findall(r"^\t(\w+)(.*?)// ([0-9A-F]+):", listing, re.MULTILINE)
    code = [(name, operands, int(address, 16)) for name, operands, address in found]
    loops = [
        [name for name, _, at in code if end + 4 * (int(words) - 65535) <= at <= end]
        for branch, words, end in code
        if branch.startswith(("s_cbranch", "s_branch")) and int(words) >= 32768
    ]

    def products(loop: list[str]) -> list[str]:
        return [name for name in loop if name.startswith(("v_wmma", "v_mfma"))]

    loop = max(loops, key=lambda loop: len(products(loop)))
    loads = [load_bits(name) for name in loop if name.startswith(("global_load", "buffer_load"))]
    text = " ".join(operands for _, operands, _ in code)
    used = (re.findall(rf"\b{file}(?:\[\d+:)?(\d+)", text) for file in "va")
    return Figures(
        sum(max(map(int, numbers), default=-1) + 1 for numbers in used),
        sum(name.startswith(("scratch_", "v_writelane")) for name, _, _ in code),
        min(loads),
        products(loop)[0].split("_", 3)[3],
        len(products(loop)),
        wave * sum(loads) // 8,
    )


def check_one_workgroup(program: Program, arch: str, a: np.ndarray, b: np.ndarray) -> None:
    code, result = read_code_object(program.binary), np.full((SIZE, SIZE), np.nan, np.float16)
    space, kernel = AddressSpace(), code.descriptor
    arguments = np.array([3, 4, 5, 0]) << 32
    for number, memory in enumerate([code.image, arguments, result, a, b], 1):
        space.map(number << 32, memory)
    shape = (1 << 32) + code.entry_offset, (1, 1, 1), (program.workgroup[0], 1, 1), kernel.wave
    registers = kernel.rsrc1, kernel.rsrc2, kernel.rsrc3, (0, 2)
    Executor(arch, space).run(Dispatch(*shape, *registers, kernel.group_segment_bytes))
    rows, columns = (np.unique(x) for x in np.nonzero(result == result))
    expected = a[rows].astype(np.float32) @ b[:, columns].astype(np.float32)
    if not rows.size or not np.array_equal(result[np.ix_(rows, columns)], expected.astype("f2")):
        sys.exit(f"wrong product on {arch}")


def main(architectures: list[str]) -> None:
    try:
        llvm_tool("llvm-objdump")
    except DeviceError as error:
        print(f"skipped: {error}")
        return
    a, b = np.random.default_rng(0).integers(-2, 3, (2, SIZE, SIZE), np.int8).astype(np.float16)
    has_peer, missed = is_installed("tinygrad"), []
    for arch in architectures:
        program, wave = our_program(arch), CHIPS[arch].wave
        if arch in SIMULATED:
            check_one_workgroup(program, arch, a, b)
        ours = measure(disassemble_object(program.binary), wave)
        listing = tinygrads_listing(arch) if has_peer else None
        both = [ours, measure(listing, wave)] if listing else [ours]
        print(f"{arch:<32}{'tinycore':>14}{'tinygrad' * bool(listing):>14}")
        for label, *values in zip(Figures._fields, *both):
            print(f"  {label.replace('_', ' '):<30}" + "".join(f"{x:>14}" for x in values))
        print(
            f"  {'matrix instructions per KiB':<30}" + "".join(f"{x.per_kib:14.2f}" for x in both)
        )
        too_few = listing and ours.per_kib < 2 * both[1].per_kib
        if too_few or ours.spill_instructions or ours.narrowest_load_bits < 128:
            missed.append(arch)
    if missed:
        sys.exit(f"spills, narrow loads, or under twice tinygrad's reuse on {', '.join(missed)}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CHIPS))
