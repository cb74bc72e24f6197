"""The state of workgroups in flight. Each register is an array, with an element a work item."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tinygrad_qcom.simulator.memory import AddressSpace, Array, SimulatorError

FIRST_SHARED = 48 * 4
"""From r48 on, a register belongs to a whole wave."""
PREDICATE = 62 * 4
_POISON = 0xFFC5FEED  # a NaN, also as two halves, and an index far out of range


@dataclass(frozen=True)
class Dispatch:
    code: bytes
    grid: tuple[int, int, int]
    workgroup: int
    wave: int = 64
    full_registers: int = 48
    constants: Array | None = None
    """Only those that were loaded are non-negative."""
    local_id: int = 252
    group_id: int = 252
    shared_bytes: int = 0
    private_bytes: int = 0
    textures: Sequence[Array] = ()
    """Each by row, column and channel, as are `storage`."""
    storage: Sequence[Array] = ()


class Fibers:
    def __init__(
        self, dispatch: Dispatch, space: AddressSpace, groups: Array, used: frozenset[int]
    ) -> None:
        self.dispatch, self.space, self.groups = dispatch, space, len(groups)
        self.count = len(groups) * dispatch.workgroup
        self.everyone = np.arange(self.count)
        self.group, item = np.divmod(self.everyone, dispatch.workgroup)
        self.wave_starts = np.flatnonzero(item % dispatch.wave == 0)
        self.wave = np.cumsum(item % dispatch.wave == 0) - 1
        self.full = {number: np.full(self.count, _POISON, np.uint32) for number in used}
        self.halves = {
            (number, part): words.view(np.uint16)[part::2]
            for number, words in self.full.items()
            for part in (0, 1)
        }
        x, y, _ = dispatch.grid
        ids = groups % x, groups // x % y, groups // (x * y)
        for axis in range(3):
            if dispatch.local_id + axis in used:
                self.full[dispatch.local_id + axis][:] = 0 if axis else item
            if dispatch.group_id + axis in used:
                self.full[dispatch.group_id + axis][:] = ids[axis][self.group]
        given = np.empty(0) if dispatch.constants is None else dispatch.constants
        self.constants = given.astype(np.uint32)
        self.shared = np.full(self.groups * dispatch.shared_bytes, 0xFF, np.uint8)
        self.private = np.full(self.count * dispatch.private_bytes, 0xFF, np.uint8)
        self.unparked: Array | None = None
        """The work items at this instruction. None stands for all."""
        self.mask: Array | None = None
        """Those of them that are not predicated off."""

    def active(self) -> Array | slice:
        return slice(None) if self.mask is None else np.flatnonzero(self.mask)

    def any_in_wave(self, flags: Array) -> Array:
        return np.logical_or.reduceat(flags, self.wave_starts)[self.wave]

    def write_shared(self, register: Array, values: Array) -> None:
        """Every work item of a wave sees what its active ones wrote."""
        if self.mask is None:
            register[:] = values
        else:
            chosen = np.empty(len(self.wave_starts), register.dtype)
            chosen[self.wave[self.mask]] = np.broadcast_to(values, self.count)[self.mask]
            np.copyto(register, chosen[self.wave], where=self.any_in_wave(self.mask))

    def check_barrier(self) -> None:
        if self.mask is not None:
            arrived = self.mask.reshape(self.groups, -1)
            if (arrived.any(1) != arrived.all(1)).any():
                raise SimulatorError("only some work items of a workgroup reach the barrier")


Step = Callable[[Fibers], None]
