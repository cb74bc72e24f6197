"""usage: failure.py HOW. One rank fails in that way, after the third checkpoint."""

import os
import signal
import sys
import time
from pathlib import Path

import tinycore_mpi as mpi
from tinycore import Tensor

how = sys.argv[1]


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


for step in range(1, 5):
    if step == 4 and mpi.rank == (0 if how == "killed while saving" else 1):
        Path("failed at").write_text(str(time.time()))
        if how == "raises":
            raise ValueError("no such file of examples")
        if how == "exits":
            sys.exit(0)
        if how == "killed":
            kill()
        os.fsync = kill
    mpi.save({f"part {mpi.rank}": Tensor([step] * 1000)}, "state.safetensors")
