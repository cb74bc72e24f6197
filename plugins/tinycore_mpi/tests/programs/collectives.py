import os

import numpy as np
from shared import numbers, report

import tinycore_mpi as mpi
from tinycore import Device, Tensor, TinyJit, dtypes

rank, last, found = mpi.rank, mpi.size - 1, {"traces": 0}
x = Tensor(numbers(rank))
found["cores"] = os.sched_getaffinity(0), Device["CPU"].compiler.target.parallelism
found["ranks"] = mpi.rank, mpi.local_rank, mpi.size


@TinyJit
def several(x):
    found["traces"] += 1
    mpi.barrier()
    total = mpi.all_reduce(x * 2)
    part = mpi.reduce_scatter(x + total, axis=1)
    return (
        total,
        part,
        mpi.all_gather(part, -1, uneven=True),
        mpi.all_gather(x),
        mpi.broadcast(x, last),
    )


found["jitted"] = [[y.numpy() for y in several(Tensor(numbers(rank, i)))] for i in range(4)]

with_nans = numbers(rank)
with_nans[0, rank] = np.nan
kinds = {"float32": with_nans, "int8": (numbers(rank) * 2).astype(np.int8), "bool": with_nans > 0}
for kind, array in kinds.items():
    for op in ("sum", "mean", "prod", "max", "min"):
        found[kind, op] = array, mpi.all_reduce(Tensor(array), op).numpy()

narrow = Tensor([256.0 if rank == 0 else 1.0], dtype=dtypes.bfloat16)
moved = [mpi.all_reduce(narrow), mpi.all_gather(narrow), mpi.broadcast(narrow)]
found["narrow"] = [(str(y.dtype), y.tolist()) for y in moved]
found["small"] = [
    mpi.all_reduce(Tensor(rank)).item(),
    mpi.broadcast(Tensor(rank), last).item(),
    mpi.all_gather(Tensor.ones(0, 2)).shape,
    mpi.reduce_scatter(Tensor([1.0])).tolist(),
]

wrong = {
    "shape": lambda: mpi.all_reduce(x.T if rank == last else x),
    "dtype": lambda: mpi.broadcast(x.int() if rank == last else x),
    "length": lambda: mpi.all_gather(x[: 1 + (rank == last)]),
    "call": lambda: mpi.barrier() if rank == last else mpi.all_reduce(x, "max"),
    "replay": lambda: mpi.barrier() or mpi.all_reduce(x[0]) if rank == last else several(x),
    "op": lambda: mpi.all_reduce(x, "median"),
    "root": lambda: mpi.broadcast(x, mpi.size),
    "axis": lambda: mpi.all_gather(x, 2),
    "type": lambda: mpi.all_reduce(numbers(0)),
    "path": lambda: mpi.save({"x": x}, "missing/file.safetensors"),
}
for name, call in wrong.items():
    try:
        call()
    except Exception as error:
        found[name] = f"{type(error).__name__}: {error}"
found["afterwards"] = mpi.all_reduce(Tensor(1)).item()
report(rank, found)
