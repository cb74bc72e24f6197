"""An allocator that keeps freed blocks for reuse, in front of a device's own."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

H = TypeVar("H")


def size_class(nbytes: int) -> int:
    """`nbytes` rounded up to four significant bits, which adds less than an eighth."""
    if nbytes <= 16:
        return nbytes or 1
    dropped = nbytes.bit_length() - 4
    return -(-nbytes >> dropped) << dropped


class CachingAllocator(Generic[H]):
    """Keeps up to `limit_bytes` of freed blocks, and releases those freed longest ago.

    `free` runs in finalizers: in any thread, and between any two steps of these methods. So there
    is no lock. A block belongs to whoever pops it from its shelf, which is one atomic step.
    """

    def __init__(
        self, allocate: Callable[[int], H], release: Callable[[H], None], limit_bytes: int
    ) -> None:
        self._allocate = allocate
        self._release = release
        self._limit_bytes = limit_bytes
        self._tickets = itertools.count()
        self._shelves: dict[int, dict[int, H]] = {}  # size class -> ticket -> block
        self._by_age: OrderedDict[int, int] = OrderedDict()  # ticket -> size class
        self.cached_bytes = 0

    def allocate(self, nbytes: int) -> H:
        """A block of at least `nbytes`, with any contents."""
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        size = size_class(nbytes)
        if shelf := self._shelves.get(size):
            try:
                ticket, handle = shelf.popitem()  # the newest is the likeliest to be in a cache
            except KeyError:
                pass
            else:
                self.cached_bytes -= size
                self._by_age.pop(ticket, None)
                return handle
        try:
            return self._allocate(size)
        except MemoryError:
            self.trim()
        try:
            return self._allocate(size)
        except MemoryError as error:
            raise MemoryError(
                f"out of memory: cannot allocate {nbytes:,} bytes ({nbytes / 2**20:,.1f} MiB)"
            ) from error

    def free(self, handle: H, nbytes: int) -> None:
        """Give back a block, with the size that was asked for."""
        size = size_class(nbytes)
        if size > self._limit_bytes:
            self._release(handle)
            return
        ticket = next(self._tickets)
        self._shelves.setdefault(size, {})[ticket] = handle
        self._by_age[ticket] = size
        self.cached_bytes += size
        while self.cached_bytes > self._limit_bytes and self._release_oldest():
            pass

    def trim(self) -> None:
        """Release every block that is kept."""
        while self._release_oldest():
            pass

    def _release_oldest(self) -> bool:
        """Returns whether there may be more."""
        try:
            ticket, size = self._by_age.popitem(last=False)
        except KeyError:
            return False
        try:
            handle = self._shelves[size].pop(ticket)
        except KeyError:  # it was handed out meanwhile
            return True
        self.cached_bytes -= size
        self._release(handle)
        return True
