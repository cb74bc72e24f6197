"""An optimizer whose state is divided among the ranks (ZeRO's first stage, arXiv:1910.02054)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tinycore import DType, Tensor, nn
from tinycore_mpi.collectives import from_owners, shape_of
from tinycore_mpi.world import rank, size


def _owners(params: Sequence[Tensor]) -> list[int]:
    """From the largest down, each goes to the rank that has least so far."""
    loads, owners = [0] * size, [0] * len(params)
    sizes = [math.prod(shape_of(param)) for param in params]
    for i in sorted(range(len(params)), key=lambda i: -sizes[i]):
        owners[i] = loads.index(min(loads))
        loads[owners[i]] += sizes[i]
    return owners


class ShardedOptimizer(nn.optim.Optimizer):
    """`kind(params, **settings)`, where each rank has the state of some parameters and steps those.

    Its tensors have the names that the plain optimizer's have, so a file of either loads into both,
    on any number of ranks.
    """

    def __init__(
        self, kind: Callable[..., nn.optim.Optimizer], params: Iterable[Tensor], **settings: Any
    ) -> None:
        if not callable(kind):
            raise TypeError("ShardedOptimizer takes a kind of optimizer, such as nn.optim.AdamW")
        sorted_out = nn.optim.Optimizer(params, 0.0)
        self.params, self.buffers = sorted_out.params, sorted_out.buffers
        del sorted_out
        self._owners = _owners(self.params)
        self._own = [i for i, owner in enumerate(self._owners) if owner == rank]
        stand_in = Tensor.zeros(1, dtype=self.params[0].dtype, device=self.params[0].device)
        local = kind([self.params[i] for i in self._own] or [stand_in], **settings)
        if local.members != [local]:
            raise TypeError("put ShardedOptimizers in a group, not a group in a ShardedOptimizer")
        self._local = lambda: local  # `get_state_dict` does not look into functions
        self.device = local.device
        self._name_the_state()

    def _name_the_state(self) -> None:
        """The local optimizer numbers only its own parameters."""
        local = self._local()
        for name, state in vars(local).items():
            if name in ("params", "buffers") or not nn.state.get_parameters(state):
                continue
            if isinstance(state, dict) and state.keys() <= set(range(len(local.params))):
                state = {i: state[own] for own, i in enumerate(self._own) if own in state}
            elif isinstance(state, list) and len(state) == len(local.params):
                state = dict(zip(self._own, state))
            vars(self)[name] = state
        vars(self).setdefault("masters", {})

    def cast_parameters(self, dtype: DType | str) -> None:
        """Give the parameters a narrower type. Each one's float32 master is on its own rank."""
        self._local().cast_parameters(dtype)
        for param, owner in zip(self.params, self._owners):
            if owner != rank:
                param.replace(param.detach().cast(dtype)).realize().grad = None
        self._name_the_state()

    def schedule_step(self, only_if: Tensor | None = None) -> list[Tensor]:
        """Step this rank's parameters, and fetch the others. All ranks must call it."""
        written = self._local().schedule_step(only_if)
        grads = [grad for param in self.params if (grad := param.grad) is not None]
        Tensor.realize(*written, *grads, *self.params, *self.buffers)
        if size > 1:
            for i, stepped in from_owners("a step", self.params, self._owners).items():
                self.params[i].assign(stepped)
        return list(self.params)
