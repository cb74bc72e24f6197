"""Writes the state of all ranks as one safetensors file, which any number of ranks can load."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from mpi4py import MPI

from tinycore import Device, DeviceError, Tensor, dtypes, nn
from tinycore_mpi.collectives import as_bits
from tinycore_mpi.progress import wait
from tinycore_mpi.world import Agreement, gather_objects, rank, world


def _collected(own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """On rank 0, each tensor from the first rank that has its name."""
    forms = {name: (x.shape, x.dtype.name, as_bits(x).dtype.name) for name, x in own.items()}
    whole, taken = dict(own), set[str]()
    for origin, theirs in enumerate(gather_objects(forms)):
        for name, (shape, dtype, bits) in theirs.items():
            if origin and name not in taken and rank == origin:
                wait(world.Isend((as_bits(own[name]).numpy(), MPI.BYTE), 0))
            elif name not in taken and origin != rank == 0:
                wait(world.Irecv((array := np.empty(shape, bits), MPI.BYTE), origin))
                whole[name] = Tensor(array, _host()).bitcast(getattr(dtypes, dtype))
        taken |= theirs.keys()
    return whole


def _host() -> str:
    """Other ranks' state may not fit on a GPU."""
    try:
        return Device.canonicalize("CPU")
    except DeviceError:
        return "PYTHON"


def save(
    state: object, path: str | os.PathLike[str], metadata: Mapping[str, Any] | None = None
) -> None:
    """Write the tensors that `state` holds on any rank. All ranks call it, and rank 0 writes.

    When it returns, the file is complete. If it fails, an earlier file stays whole.
    """
    own = nn.state.get_state_dict(state)
    Agreement("save").numbers()
    whole, failure = _collected(own), None
    if rank == 0:
        try:
            nn.state.safe_save(whole, path, metadata)
        except OSError as error:
            failure = error
    if Agreement("the end of save", number=failure is not None).numbers()[0]:
        raise gather_objects(failure)[0]
