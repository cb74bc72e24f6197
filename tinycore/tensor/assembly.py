"""Tensors put together from others: padded, joined, repeated and masked."""

from __future__ import annotations

from tinycore.tensor.reductions import Reductions


class Assembly(Reductions):
    __slots__ = ()
