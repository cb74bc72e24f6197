"""NVIDIA's command-line tools: from its wheels if they are installed, else from a CUDA toolkit."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from tinycore.backend import DeviceError

_WHEELS = {
    "ptxas": "nvidia-cuda-nvcc",
    "nvcc": "nvidia-cuda-nvcc",
    "nvdisasm": "nvidia-cuda-nvdisasm",
}


class Resources(NamedTuple):
    """What each thread of a kernel needs."""

    registers: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int


def _wheel_folders(tool: str) -> list[str]:
    try:
        wheel = importlib.metadata.distribution(_WHEELS[tool])
    except importlib.metadata.PackageNotFoundError:
        return []
    return [str(wheel.locate_file(f"nvidia/cu{wheel.version.partition('.')[0]}/bin"))]


def find_tool(tool: str) -> str | None:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [*_wheel_folders(tool), *(os.path.join(home, "bin") for home in homes if home)]
    return shutil.which(tool, path=os.pathsep.join([*folders, *os.get_exec_path()]))


def require_tool(tool: str) -> str:
    if (path := find_tool(tool)) is None:
        raise DeviceError(
            f"NVIDIA's {tool} was not found; run `pip install 'tinygrad_nv[cubin]'`, "
            "or set CUDA_HOME to a CUDA toolkit"
        )
    return path


def tool_fingerprint(tool: str) -> str:
    """Changes when the tool is replaced, and is quicker than asking its version."""
    status = os.stat(path := require_tool(tool))
    return f"{path} {status.st_size} {status.st_mtime_ns}"


def _run(tool: str, suffix: str, content: bytes, *flags: str) -> tuple[bytes, str]:
    """Run `tool` on a file. Returns the file `output` if it made one, and what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"kernel{suffix}").write_bytes(content)
        command = [os.path.abspath(require_tool(tool)), *flags, f"kernel{suffix}"]
        done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        printed = (done.stdout + done.stderr).decode(errors="replace")
        if done.returncode:
            raise DeviceError(f"{tool} failed with status {done.returncode}:\n{printed.strip()}")
        output = Path(folder, "output")
        return output.read_bytes() if output.exists() else b"", printed


def assemble(ptx: str, arch: str) -> bytes:
    """The cubin of `ptx`."""
    return _run("ptxas", ".ptx", ptx.encode(), f"-arch={arch}", "-o", "output")[0]


def assemble_with_report(ptx: str, arch: str) -> tuple[bytes, Resources]:
    """The cubin of a module of one kernel, and what ptxas says that it needs."""
    cubin, log = _run("ptxas", ".ptx", ptx.encode(), f"-arch={arch}", "-v", "-o", "output")
    subjects = ("registers", "bytes stack frame", "bytes spill stores", "bytes spill loads")
    return cubin, Resources(*(int(re.findall(rf"(\d+) {x}", log)[0]) for x in subjects))


def machine_code(cubin: bytes) -> str:
    """The SASS listing."""
    return _run("nvdisasm", ".cubin", cubin, "--print-code")[1]


def nvcc(source: str, arch: str, *flags: str) -> str:
    """The PTX of CUDA C++."""
    return _run("nvcc", ".cu", source.encode(), f"-arch={arch}", *flags, "-ptx", "-o", "output")[
        0
    ].decode()
