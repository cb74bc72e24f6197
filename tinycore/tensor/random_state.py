"""The seed and the count of draws on each device.

Both are tensors that are only ever written in place, so a JIT replay advances and follows them.
"""

from __future__ import annotations

import operator
import os
import threading
from typing import NamedTuple, Self

import numpy as np

from tinycore.ir.dtype import dtypes
from tinycore.ir.shape import Shape, iota
from tinycore.runtime.selection import canonical_name
from tinycore.tensor.distributions import Draw
from tinycore.tensor.indexing import Indexing
from tinycore.tensor.trace import untraced

_STATE_VERSION = 1


class _Stream(NamedTuple):
    seed: Indexing
    draws: Indexing

    def set(self, seed: int, draws: int) -> None:
        for tensor, number in zip(self, (seed, draws)):
            tensor.assign(type(tensor)(np.uint64(number), tensor.device))
        self.seed.realize(self.draws)


class _Streams:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.seed = int.from_bytes(os.urandom(8))
        self.by_device: dict[str, _Stream] = {}

    def on(self, device: str, kind: type[Indexing]) -> _Stream:
        if device not in self.by_device:
            with untraced():  # made as part of a capture, it would start again in each replay
                seed, draws = (kind(np.uint64(number), device) for number in (self.seed, 0))
            self.by_device[device] = _Stream(seed, draws)
        return self.by_device[device]


_streams = _Streams()


class RandomState(Indexing):
    __slots__ = ()

    @staticmethod
    def manual_seed(seed: int = 0) -> None:
        """Start the random numbers of every device again from `seed`. All give the same stream."""
        seed = operator.index(seed) % (1 << 64)
        with _streams.lock:
            _streams.seed = seed
            for stream in _streams.by_device.values():
                stream.set(seed, 0)

    @classmethod
    def get_rng_state(cls, device: str | None = None) -> Self:
        """Where a device's random numbers stand, as three uint64s: version, seed and draws."""
        with _streams.lock:
            seed, draws = _streams.on(canonical_name(device), cls)
            place = iota((3,), 0)
            state = (place < 1).where(_STATE_VERSION, (place < 2).where(seed.uop, draws.uop))
            return cls._constant(state, seed.device).realize()

    @classmethod
    def set_rng_state(cls, state: Self, device: str | None = None) -> None:
        """Make a device go on from a state that `get_rng_state` gave, on any device."""
        if not isinstance(state, Indexing) or (state.shape, state.dtype) != ((3,), dtypes.uint64):
            raise ValueError("a random state is the tensor of three uint64s from get_rng_state")
        version, seed, draws = state.tolist()
        if version != _STATE_VERSION:
            raise ValueError(
                f"this random state has version {version}; this tinycore reads {_STATE_VERSION}"
            )
        with _streams.lock:
            _streams.on(canonical_name(device), cls).set(seed, draws)

    @classmethod
    def _draw(cls, shape: Shape, device: str) -> Draw:
        """Take the next key. That happens now, so that no chain of lazy states grows."""
        with _streams.lock:
            seed, draws = _streams.on(device, cls)
            key = draws.threefry(seed)
            key.realize(draws.assign(draws + 1))
        return Draw(key.uop, shape)
