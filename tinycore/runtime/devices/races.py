"""Finds data races for the reference device: two work items at one element, with no barrier."""

from __future__ import annotations

import numpy as np

from tinycore.backend.contract import DeviceError
from tinycore.ir.numbers import Array

_NOBODY, _SEVERAL = -1, -2


class Accesses:
    """Who has written and read each element of some equally long parts of memory."""

    def __init__(self, name: str, total: int, part: int) -> None:
        self._name, self._part = name, part
        self._writer = np.full(total, _NOBODY, np.int64)
        self._reader = np.full(total, _NOBODY, np.int64)
        self.unfinished = np.zeros(total, bool)
        """Where a FETCH has not been waited for."""

    def forget(self, parts: Array) -> None:
        """A barrier in each of the parts that this mask selects."""
        for table in (self._writer, self._reader):
            table.reshape(-1, self._part)[parts] = _NOBODY

    def record(self, items: Array, position: Array, mask: Array, writes: bool) -> None:
        items, position, mask = np.broadcast_arrays(items, position, mask)
        items, position = items[mask], position[mask]
        does = "writes" if writes else "reads"

        def refuse(where: Array, reason: str) -> None:
            if where.any():
                item, at = items[where][0], position[where][0] % self._part
                raise DeviceError(
                    f"race in {self._name}: work item {item} {does} element {at}, {reason}"
                )

        def by_another(table: Array) -> Array:
            return (table[position] != _NOBODY) & (table[position] != items)

        refuse(self.unfinished[position], "which a FETCH may not have reached yet")
        refuse(by_another(self._writer), "which another wrote with no barrier between")
        read = by_another(self._reader)
        if writes:
            refuse(read, "which another read with no barrier between")
            self._writer[position] = items
            refuse(by_another(self._writer), "and so does another")
        else:
            self._reader[position] = items
            self._reader[position[read | by_another(self._reader)]] = _SEVERAL
