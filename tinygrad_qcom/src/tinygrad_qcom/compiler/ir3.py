"""Has a worker process compile NIR, so that a failure in Mesa is an error and not a crash."""

from __future__ import annotations

import atexit
import functools
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import threading

from tinycore.backend import DeviceError
from tinygrad_qcom.compiler import mesa

# A preamble precomputes uniform values, of which these kernels have next to none.
_SETTINGS = {"IR3_SHADER_DEBUG": "nopreamble"}
_DEFAULTS = {"NIR_DEBUG": "novalidate"}  # the wheel would validate after each of its passes


@functools.cache
def require_mesa() -> None:
    try:
        found = importlib.metadata.version("tinymesa")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if found != mesa.VERSION:
        raise DeviceError(
            f"Mesa's compiler for Adreno needs tinymesa {mesa.VERSION}, and {found} is installed: "
            "pip install 'tinygrad_qcom[mesa]'"
        )


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        path = {"PYTHONPATH": os.pathsep.join(x for x in sys.path if x)}
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "tinygrad_qcom.compiler.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=_DEFAULTS | dict(os.environ) | _SETTINGS | path,
            start_new_session=True,  # Ctrl-C is for the parent
        )

    def _stop(self) -> str:
        """Returns what it complained of."""
        process, self._process = self._process, None
        if process is None:
            return ""
        with self._log, process:
            process.kill()
            self._log.seek(0)
            return self._log.read().decode(errors="replace")[-2000:].strip()

    def compile(self, chip_number: int, source: str) -> bytes:
        with self._lock:
            if self._process is not None and self._process.poll() is not None:
                self._stop()
            process = self._process = self._process or self._start()
            assert process.stdin is not None and process.stdout is not None
            try:
                process.stdin.write(json.dumps([chip_number, source]).encode() + b"\n")
                process.stdin.flush()
                answer = process.stdout.readline()
            except BrokenPipeError:
                answer = b""
            except BaseException:  # its answer would be taken for the next one's
                self._stop()
                raise
            if not answer.endswith(b"\n"):
                raise DeviceError(f"Mesa could not compile a kernel: {self._stop()}")
            return bytes.fromhex(answer.decode())


@functools.cache
def _worker_of(process_id: int) -> _Worker:
    return _Worker()


def compile_nir(chip_number: int, source: str) -> bytes:
    """The bytes of a `Shader`."""
    return _worker_of(os.getpid()).compile(chip_number, source)
