"""Collectives on tensors. Each runs at once, and again at its place in a TinyJit's replays."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from tinycore import Tensor, call_host, dtypes
from tinycore_mpi.progress import wait
from tinycore_mpi.world import Agreement, Array, gather_bytes, lengths_of_parts, rank, size, world

_OPS = {"sum": MPI.SUM, "mean": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}
_UNSIGNED = {1: dtypes.uint8, 2: dtypes.uint16}


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"a collective takes a Tensor, not a {type(tensor).__name__}")
    if len(shape := tuple(x for x in tensor.shape if isinstance(x, int))) != tensor.ndim:
        raise ValueError(f"a collective needs a fixed shape, not {tensor.shape}")
    return shape


def bytes_in(tensor: Tensor) -> int:
    return math.prod(shape_of(tensor)) * tensor.dtype.itemsize


def describe(tensor: Tensor) -> str:
    shape = shape_of(tensor)
    return f"{tensor.dtype} of shape {shape}"


def as_bits(tensor: Tensor) -> Tensor:
    """In a type that NumPy has. `bitcast` turns it back."""
    is_narrow = dtypes.is_float(tensor.dtype) and tensor.dtype.itemsize < 4
    return tensor.detach().bitcast(_UNSIGNED[tensor.dtype.itemsize]) if is_narrow else tensor


def _with_axis_first(tensor: Tensor, axis: int) -> Tensor:
    if not -len(shape_of(tensor)) <= axis < tensor.ndim:
        raise IndexError(f"a tensor of shape {tensor.shape} has no axis {axis}")
    return tensor.transpose(0, axis)


@functools.cache
def _keeping_nans(op: str) -> MPI.Op:
    """MPI's own maximum and minimum drop a NaN or not, by the order of the ranks."""
    function = np.maximum if op == "max" else np.minimum

    def combine(given: Any, total: Any, kind: MPI.Datatype) -> None:
        into = np.frombuffer(total, f"f{kind.Get_size()}")
        function(np.frombuffer(given, into.dtype), into, out=into)

    return MPI.Op.Create(combine, commute=True)


def _operands(array: Array, op: str) -> tuple[Array, MPI.Op]:
    if array.dtype.kind == "f":
        wide = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
        return wide, _keeping_nans(op) if op in ("max", "min") else _OPS[op]
    if op == "mean":
        return array.astype(np.float64), MPI.SUM
    if array.dtype.kind == "b":
        return array, MPI.LOR if op in ("sum", "max") else MPI.LAND
    return array, _OPS[op]


def _reduce(name: str, tensor: Tensor, op: str, rows: Sequence[int] | None = None) -> Tensor:
    """With `rows`, each rank gets so many rows of the result; otherwise all of it."""
    if op not in _OPS:
        raise ValueError(f"op is one of {', '.join(_OPS)}, not {op!r}")
    plan = name, describe(tensor)

    def reduce(array: Array) -> list[Array]:
        Agreement(*plan).numbers()
        total, how = _operands(array, op)
        if rows is None:
            wait(world.Iallreduce(MPI.IN_PLACE, total, how))
        else:
            terms, total = total, np.empty((rows[rank], *total.shape[1:]), total.dtype)
            counts = [count * math.prod(total.shape[1:]) for count in rows]
            wait(world.Ireduce_scatter(terms, total, counts, how))
        return [total / size if op == "mean" else total]

    keeps_type = op != "mean" or dtypes.is_float(tensor.dtype)
    return call_host(reduce, tensor)[0].cast(tensor.dtype if keeps_type else dtypes.default_float)


def all_reduce(tensor: Tensor, op: str = "sum") -> Tensor:
    """The "sum", "mean", "prod", "max" or "min" of the ranks' tensors, element by element."""
    return _reduce(f"all_reduce({op})", tensor, op)


def reduce_scatter(tensor: Tensor, op: str = "sum", axis: int = 0) -> Tensor:
    """This rank's part, along `axis`, of what `all_reduce` would give."""
    moved = _with_axis_first(tensor, axis)
    name = f"reduce_scatter({op}) along axis {axis % tensor.ndim}"
    return _reduce(name, moved, op, lengths_of_parts(shape_of(moved)[0])).transpose(0, axis)


def all_gather(tensor: Tensor, axis: int = 0, uneven: bool = False) -> Tensor:
    """The ranks' tensors joined along `axis`, on which they may differ in size if `uneven`."""
    moved = _with_axis_first(tensor, axis)
    shape = tuple(
        "any" if uneven and i == axis % tensor.ndim else x for i, x in enumerate(tensor.shape)
    )
    plan = f"all_gather along axis {axis % tensor.ndim}", f"{tensor.dtype} of shape {shape}"

    def gather(array: Array) -> list[Array]:
        rows = Agreement(*plan, number=len(array)).numbers()
        whole = np.empty((sum(rows), *array.shape[1:]), array.dtype)
        counts = [count * math.prod(array.shape[1:]) * array.itemsize for count in rows]
        wait(world.Iallgatherv((array, MPI.BYTE), (whole, counts, MPI.BYTE)))
        return [whole]

    return call_host(gather, as_bits(moved))[0].bitcast(tensor.dtype).transpose(0, axis)


def broadcast(tensor: Tensor, root: int = 0) -> Tensor:
    """The tensor of rank `root`. The others give one of the same shape and dtype."""
    if not 0 <= operator.index(root) < size:
        raise ValueError(f"the root is a rank from 0 to {size - 1}, not {root}")
    plan = f"broadcast from rank {root}", describe(tensor)

    def send(array: Array) -> list[Array]:
        Agreement(*plan).numbers()
        wait(world.Ibcast((array, MPI.BYTE), root))
        return [array]

    return call_host(send, as_bits(tensor))[0].bitcast(tensor.dtype)


def barrier() -> None:
    """Wait until all ranks have come here."""

    def meet() -> None:
        Agreement("barrier").numbers()

    call_host(meet)


def from_owners(name: str, tensors: Sequence[Tensor], owners: Sequence[int]) -> dict[int, Tensor]:
    """By position, each of `tensors` that another rank owns, as that rank has it."""
    plan = name, *(f"tensor {i} as {describe(x)}" for i, x in enumerate(tensors))
    bits = list(map(as_bits, tensors))
    forms = [(shape_of(x), np.dtype(x.dtype.name)) for x in bits]
    owned = [[i for i, owner in enumerate(owners) if owner == r] for r in range(size)]
    sizes = [[bytes_in(tensors[i]) for i in positions] for positions in owned]

    def exchange(*arrays: Array) -> list[Array]:
        Agreement(*plan).numbers()
        own = np.concatenate([np.empty(0, np.uint8), *(x.ravel().view(np.uint8) for x in arrays)])
        parts = gather_bytes(own, list(map(sum, sizes)))
        return [
            piece.view(forms[i][1]).reshape(forms[i][0])
            for r, part in enumerate(parts)
            for i, piece in zip(owned[r], np.split(part, list(itertools.accumulate(sizes[r]))))
            if r != rank
        ]

    received = call_host(exchange, *(bits[i] for i in owned[rank]), device=tensors[0].device)
    theirs = [i for r, positions in enumerate(owned) for i in positions if r != rank]
    return {i: x.bitcast(tensors[i].dtype).shard_like(tensors[i]) for i, x in zip(theirs, received)}
