"""Ends the whole job when one rank fails or leaves early, where MPI would let the others hang."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from types import TracebackType

from mpi4py import MPI

from tinycore_mpi.progress import stop_polling
from tinycore_mpi.world import Agreement, MismatchError, rank, size, world

_OUTPUT_SECONDS = 0.2  # mpiexec drops what it has not forwarded by the time of an abort


def end_together() -> None:
    process, report = os.getpid(), sys.excepthook

    def is_rank() -> bool:
        return os.getpid() == process and not MPI.Is_finalized()

    def abort(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        report(kind, error, at)
        if not is_rank():
            return
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            where = f"rank {rank} of {size}, on {MPI.Get_processor_name()}"
            sys.stderr.write(f"tinycore_mpi: {where}, ends the job: {kind.__name__}: {error}\n")
            sys.stderr.flush()
        time.sleep(_OUTPUT_SECONDS)
        world.Abort(1)

    def wait_for_the_others() -> None:
        """A rank that goes on to a collective meets this in its place, and raises."""
        while is_rank():
            with contextlib.suppress(MismatchError):
                Agreement("the end of its program").numbers()
                return stop_polling()

    sys.excepthook = abort
    atexit.register(wait_for_the_others)
