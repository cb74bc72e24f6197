"""For three ranks."""

import numpy as np
from shared import report

import tinycore_mpi as mpi
from tinycore import Tensor, TinyJit, dtypes, nn

found = {}
weight, unused = Tensor([1.0 + mpi.rank]), Tensor([5.0])
optimizer = nn.optim.SGD([weight, unused])
parallel = mpi.DataParallel(optimizer)


@TinyJit
def gradient(x, count=None):
    optimizer.zero_grad()
    return parallel.backward((x * weight).mean(), count), weight.grad


# Rank 0 has two rows of each of the first four, so it replays while the others trace.
found["batches"] = [
    [y.item() for y in gradient(Tensor(parallel.split(np.arange(n, dtype=np.float32))))]
    for n in (6, 6, 5, 4, 2)
]
x = Tensor([float(mpi.rank)])
found["counted"] = [gradient(x, Tensor(1 + i * mpi.rank))[0].item() for i in range(4)]
found["unused"] = unused.grad

optimizer.zero_grad()
(x * weight).sum().backward()
for _ in range(2):
    parallel.backward((x * weight).sum(), 1)
found["accumulated"] = weight.grad.item()

wrong = {
    "gradients": lambda: parallel.backward((weight * (unused if mpi.rank else 1)).sum()),
    "model": lambda: mpi.DataParallel(nn.optim.SGD([Tensor.ones(1 + mpi.rank // 2)])),
    "lengths": lambda: parallel.split([1, 2], [3]),
    "weight": lambda: parallel.backward(weight.sum(), 0.5),
}
for name, call in wrong.items():
    try:
        call()
    except Exception as error:
        found[name] = f"{type(error).__name__}: {error}"

# Two parameters for three ranks, in mixed precision, with steps too small for bfloat16 alone.
params = [Tensor([1.0, 2.0]), Tensor([3.0])]
optimizer = mpi.ShardedOptimizer(nn.optim.SGD, params, lr=2**-10)
optimizer.cast_parameters(dtypes.bfloat16)
parallel, scaler = mpi.DataParallel(optimizer), nn.optim.LossScaler()


@TinyJit
def step(x):
    optimizer.zero_grad()
    parallel.backward(scaler.scale(((params[0].sum() + params[1]) * x).sum()))
    scaler.step(optimizer)


for i in range(17):
    step(Tensor([np.inf if (i, mpi.rank) == (5, 1) else float(mpi.rank)]))
mpi.save(optimizer, "mixed.safetensors")
found["mixed"] = [x.tolist() for x in params], scaler.loss_scale.item()
report(mpi.rank, found)
