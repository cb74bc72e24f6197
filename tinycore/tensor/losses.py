"""Loss functions."""

from __future__ import annotations

from tinycore.tensor.random import Random


class Losses(Random):
    __slots__ = ()
