"""Keccak, as FIPS 202 specifies it, and a tree hash built on it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar

import numpy as np

from tinycore.ir.dtype import dtypes
from tinycore.symbolic.sizes import product
from tinycore.tensor.arguments import fixed_size
from tinycore.tensor.factorizations import Factorizations

T = TypeVar("T", bound=Factorizations)

_STATE_BYTES = 200
_LANES = 25
# The bytes taken in at a time, and the bits that end a message.
_VARIANTS = {
    "sha3_224": (144, 0x06),
    "sha3_256": (136, 0x06),
    "sha3_384": (104, 0x06),
    "sha3_512": (72, 0x06),
    "shake_128": (168, 0x1F),
    "shake_256": (136, 0x1F),
}
_LEAF_BYTES = 1 << 12
_CHUNK_BYTES = 1 << 20


def _round_constants() -> Iterator[int]:
    """Section 3.2.5: seven bits a round from a linear feedback shift register."""
    register = 1
    for _ in range(24):
        constant = 0
        for j in range(7):
            constant |= (register & 1) << 2**j - 1
            register = (register << 1) ^ (0x171 * (register >> 7))
        yield constant


def _lane_moves() -> tuple[list[int], list[int]]:
    """Sections 3.2.2 and 3.2.3: for lane `x + 5y`, the lane it comes from, and its turn."""
    sources, turns, x, y = [0] * _LANES, [0] * _LANES, 1, 0
    for step in range(1, _LANES):
        source, x, y = x + 5 * y, y, (2 * x + 3 * y) % 5
        sources[x + 5 * y], turns[x + 5 * y] = source, step * (step + 1) // 2 % 64
    return sources, turns


class _Permutation(Generic[T]):
    """Keccak-f[1600], on states that are the columns of 25 rows of uint64.

    All that differs between rounds is data, so they share their kernels.
    """

    def __init__(self, like: T) -> None:
        def column(numbers: Any) -> T:
            return like._tensor(np.array(numbers, np.uint64).reshape(-1, 1))

        sources, turns = _lane_moves()
        self.sources, self.turns = like._tensor(sources), column(turns)
        self.before, self.after = (like._tensor([(i + by) % 5 for i in sources]) for by in (4, 1))
        self.constants = [column([constant] + [0] * 24) for constant in _round_constants()]
        self.next, self.second = (
            like._tensor([i - i % 5 + (i + by) % 5 for i in range(_LANES)]) for by in (1, 2)
        )

    def __call__(self, state: T) -> T:
        for constant in self.constants:
            parity = functools.reduce(operator.xor, state.split(5)).contiguous()
            after = parity[self.after]
            mixed = state[self.sources] ^ parity[self.before] ^ (after << 1) ^ (after >> 63)
            moved = ((mixed << self.turns) | (mixed >> 64 - self.turns)).contiguous()
            state = (moved ^ (~moved[self.next] & moved[self.second]) ^ constant).contiguous()
        return state


def _variant(cfg: str | tuple[int, int]) -> tuple[int, int]:
    match _VARIANTS.get(cfg) if isinstance(cfg, str) else cfg:
        case (int(rate), int(ending)) if rate in range(72, _STATE_BYTES, 8) and 0 < ending < 0x80:
            return rate, ending
    raise ValueError(
        f"cfg must be one of {', '.join(_VARIANTS)}, or a rate (a multiple of 8 from 72 to 192) "
        f"and an ending byte (from 1 to 127), not {cfg!r}"
    )


class Hashing(Factorizations):
    __slots__ = ()

    def keccak(self, cfg: str | tuple[int, int] = "sha3_256") -> Self:
        """The Keccak digest, as uint8, of the bytes along the last axis.

        `cfg` is "sha3_224", "sha3_256", "sha3_384", "sha3_512", "shake_128" (16 bytes), "shake_256"
        (32 bytes), or a rate in bytes with the byte that ends a message.
        """
        rate, ending = _variant(cfg)
        length = fixed_size(self._shape, -1, "keccak") * self._dtype.itemsize
        padding = np.zeros(rate - length % rate, np.uint8)
        padding[0], padding[-1] = ending, 0x80 | ending * (len(padding) == 1)
        count = product(self._shape[:-1])
        messages = self.bitcast(dtypes.uint8).reshape(count, length)
        padded = messages.cat(self._tensor(padding).expand(count, len(padding)), dim=1)
        words = padded.contiguous().bitcast(dtypes.uint64).T.contiguous()
        permutation = _Permutation(self)
        state = words.zeros(_LANES, count, dtype=dtypes.uint64, device=self._device)
        for block in words.split(rate // 8):
            # Running the blocks one by one reuses one schedule, however long the message is.
            state = permutation((state ^ block.pad_to(_LANES, None)).realize(words))
        size = (_STATE_BYTES - rate) // 2
        digests = state.T.bitcast(dtypes.uint8)[:, :size]
        return digests.reshape(*self._shape[:-1], size).clone()

    def hash(self) -> Self:
        """16 bytes that identify this tensor's bytes, apart from any zeros at their end.

        The bytes are padded with zeros to whole MiB. Each 4 KiB is hashed with "shake_128", then
        the digests of each MiB, and all that again until one digest is left.
        """
        data = self.flatten().bitcast(dtypes.uint8)
        while True:
            chunks = max(-(-fixed_size(data.shape, 0, "hash") // _CHUNK_BYTES), 1)
            leaves = data.pad_to(chunks * _CHUNK_BYTES).reshape(-1, _LEAF_BYTES).keccak("shake_128")
            data = leaves.reshape(chunks, -1).keccak("shake_128").flatten()
            if chunks == 1:
                return data.clone()
