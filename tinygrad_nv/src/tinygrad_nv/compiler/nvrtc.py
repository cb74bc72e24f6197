"""Compiles CUDA C++ in process, with NVRTC."""

from __future__ import annotations

import importlib
from typing import Any

from tinycore.backend import DeviceError
from tinygrad_nv.compiler.code import Code


def _library() -> Any:
    """Slow to import, and not needed by the default route."""
    return importlib.import_module("cuda.bindings.nvrtc")


def nvrtc_version() -> str | None:
    """None if the library is not installed."""
    try:
        _, major, minor = _library().nvrtcVersion()
    except (ImportError, OSError, RuntimeError):
        return None
    return f"{major}.{minor}"


def _fetch(program: Any, what: str) -> bytes:
    _, size = getattr(_library(), f"nvrtcGet{what}Size")(program)
    content = bytearray(size)
    getattr(_library(), f"nvrtcGet{what}")(program, content)
    return bytes(content)


def compile_cuda(source: str, arch: str, *flags: str) -> Code:
    nvrtc, options = _library(), [flag.encode() for flag in (f"-arch={arch}", *flags)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"NVRTC failed with {status.name}:\n{log.strip()}")
        return Code(_fetch(program, "PTX").rstrip(b"\0").decode(), _fetch(program, "CUBIN"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
