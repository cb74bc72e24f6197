"""Finds LLVM's command-line tools. The simulator needs their disassembler: llvmlite has none."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess

from tinycore.backend import DeviceError

OLDEST_LLVM = 22
"""That of llvmlite, so that it knows all that the compiler emits."""


@functools.cache
def _major_version(path: str) -> int:
    try:
        text = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return 0
    found = re.search(r"(?:LLVM version|LLD) (\d+)\.", text)
    return int(found[1]) if found else 0


def llvm_tool(name: str) -> str:
    """The path of a tool of LLVM 22 or later: in the folder `AMD_LLVM_TOOLS`, or else on PATH."""
    folder = os.path.expanduser(os.environ.get("AMD_LLVM_TOOLS", ""))
    refused = ""
    for place in [folder] if folder else os.get_exec_path():
        for spelling in (f"{name}-{OLDEST_LLVM}", name):
            if path := shutil.which(spelling, path=place):
                if _major_version(path) >= OLDEST_LLVM:
                    return path
                refused = f" ({path} is older, or does not run)"
    raise DeviceError(
        f"{name} of LLVM {OLDEST_LLVM} is not {f'in {folder}' if folder else 'on PATH'}{refused}. "
        f"Run `conda create -p FOLDER -c conda-forge llvm-tools={OLDEST_LLVM} lld={OLDEST_LLVM}`, "
        "and set AMD_LLVM_TOOLS=FOLDER/bin"
    )


def disassemble_object(binary: bytes, *options: str) -> str:
    """A line for each instruction of an ELF file: its text, then its address and words."""
    command = [llvm_tool("llvm-objdump"), "--disassemble", *options, "-"]
    done = subprocess.run(command, input=binary, capture_output=True)
    if done.returncode:
        raise DeviceError(f"{command[0]} failed: {done.stderr.decode(errors='replace')}")
    return done.stdout.decode()
