"""Data-parallel training: one model on each rank, a part of each batch, and averaged gradients."""

from __future__ import annotations

import itertools
from typing import Any

from tinycore import Tensor, call_host, nn
from tinycore_mpi.collectives import bytes_in, describe, from_owners
from tinycore_mpi.gradients import average, in_buckets
from tinycore_mpi.sharded_optimizer import ShardedOptimizer
from tinycore_mpi.world import Agreement, lengths_of_parts, rank, size

_BROADCAST_BYTES = 64 << 20  # bounds the host's memory at the start


class DataParallel:
    """Keeps what `optimizer` trains equal on all ranks. Making it gives them the values of rank 0.

    Gradients leave in buckets of `bucket_bytes`: by default a quarter of them, from 256 KiB to
    25 MiB.
    """

    def __init__(self, optimizer: nn.optim.Optimizer, bucket_bytes: int | None = None) -> None:
        if not isinstance(optimizer, nn.optim.Optimizer):
            raise TypeError(f"DataParallel takes an optimizer, not a {type(optimizer).__name__}")
        self._params, self._examples = optimizer.params, 1
        quarter = sum(map(bytes_in, self._params)) // 4
        usual = min(max(quarter, 256 << 10), 25 << 20)
        self._bucket_bytes = usual if bucket_bytes is None else bucket_bytes
        if size == 1:
            return
        whole = [x for x in optimizer.members if not isinstance(x, ShardedOptimizer)]
        state = [*self._params, *optimizer.buffers, *(y for x in whole for y in x.masters.values())]
        about = (f"tensor {i} as {describe(x)}" for i, x in enumerate(state))
        Agreement("DataParallel", *about).numbers()
        for bucket in in_buckets(state, _BROADCAST_BYTES):
            for i, received in from_owners("DataParallel", bucket, [0] * len(bucket)).items():
                bucket[i].assign(received)
            Tensor.realize(*bucket)

    def split(self, *batch: Any) -> Any:
        """This rank's rows of each tensor, array or list; a tuple of them if there are several.

        If the rows do not divide, the first ranks get one more, and count for more in `backward`.
        """
        if len(lengths := {len(x) for x in batch}) != 1:
            raise ValueError(f"a batch has one length, not {[len(x) for x in batch]}")
        start, end = [0, *itertools.accumulate(lengths_of_parts(*lengths))][rank : rank + 2]
        if size > 1:
            call_host(lambda: setattr(self, "_examples", end - start))
        parts = tuple(x[start:end] for x in batch)
        return parts if len(parts) > 1 else parts[0]

    def backward(self, loss: Tensor, weight: int | Tensor | None = None) -> Tensor:
        """Do `loss.backward()`, average the gradients over the ranks, and return the average loss.

        `loss` is a mean over `weight` things, by default the rows that the last `split` gave.
        """
        loss.backward()
        if size == 1:
            return loss.detach()
        counted: list[float] = []

        def note(array: Any = weight) -> None:
            counted[:] = [self._examples if array is None else float(array)]
            if not (counted[0] >= 0 and counted[0] % 1 == 0):
                raise ValueError(f"the weight is a count, such as of tokens, not {counted[0]}")

        call_host(note, *([weight.reshape(())] if isinstance(weight, Tensor) else []))
        # The last layer's gradients are computed first.
        found = [(i, x, g) for i, x in enumerate(self._params) if (g := x.grad) is not None][::-1]
        plan = [f"a gradient for parameter {i} as {describe(g)}" for i, _, g in found]
        *means, mean_loss = average(
            ["DataParallel.backward", *plan, f"a loss as {describe(loss)}"],
            [*(gradient for *_, gradient in found), loss],
            lambda: int(counted[0]),
            self._bucket_bytes,
        )
        for (_, param, _), mean in zip(found, means):
            param.grad = mean
        return mean_loss
