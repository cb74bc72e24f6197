"""A bit field, written high to low as in NVIDIA's headers."""

from __future__ import annotations

from typing import NamedTuple


class Bits(NamedTuple):
    high: int
    low: int

    @property
    def mask(self) -> int:
        return (2 << self.high) - (1 << self.low)

    def __call__(self, value: int) -> int:
        """`value`, moved into the field."""
        if value < 0 or (value << self.low) & ~self.mask:
            raise OverflowError(f"{value:#x} does not fit bits {self.high}:{self.low}")
        return value << self.low

    def of(self, word: int) -> int:
        return (word & self.mask) >> self.low
