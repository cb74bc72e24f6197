"""The libraries of an installed ROCm, and its compiler of HIP C++."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from tinycore.backend import DeviceError


@functools.cache
def _load(name: str, folders: tuple[str, ...], anywhere: bool) -> ctypes.CDLL:
    paths = [str(path) for x in folders for path in sorted(Path(x, "lib").glob(f"lib{name}.so*"))]
    if not paths and anywhere and (found := ctypes.util.find_library(name)):
        paths.append(found)
    reason = f"it is not in {' or '.join(str(Path(x, 'lib')) for x in folders)}"
    for path in paths:
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            reason = str(error)
    raise DeviceError(
        f"HIP needs ROCm's lib{name}, and {reason}. Install ROCm or conda-forge's hip-runtime-amd "
        "and set ROCM_PATH to its folder, or leave HIP out of DEV: the default needs neither"
    )


def rocm_library(name: str) -> ctypes.CDLL:
    """From under `ROCM_PATH` if that is set, and otherwise from the usual places."""
    if chosen := os.environ.get("ROCM_PATH"):
        return _load(name, (os.path.expanduser(chosen),), False)
    return _load(name, tuple(filter(None, ["/opt/rocm", os.environ.get("CONDA_PREFIX")])), True)


def hip_compiler_identity() -> str:
    library = rocm_library("hiprtc")
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.hiprtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{os.path.realpath(library._name)} {major.value}.{minor.value}"


def _output(library: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(library, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(library, f"hiprtcGet{what}")(program, buffer)
    return buffer.raw


def compile_hip(source: str, arch: str, options: Sequence[str]) -> bytes:
    """A linked code object."""
    library, program = rocm_library("hiprtc"), ctypes.c_void_p()
    arguments = [option.encode() for option in (f"--offload-arch={arch}", *options)]
    if status := library.hiprtcCreateProgram(
        ctypes.byref(program), source.encode(), b"kernel.hip", 0, None, None
    ):
        raise DeviceError(f"hiprtcCreateProgram failed with error {status}")
    try:
        array = (ctypes.c_char_p * len(arguments))(*arguments)
        if status := library.hiprtcCompileProgram(program, len(arguments), array):
            log = _output(library, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(
                f"ROCm cannot compile the kernel for {arch} (error {status}); it may be too old "
                f"for this chip.\n{log}"
            )
        return _output(library, program, "Code")
    finally:
        library.hiprtcDestroyProgram(ctypes.byref(program))
