"""Random tensors."""

from __future__ import annotations

from tinycore.tensor.indexing import Indexing


class Random(Indexing):
    __slots__ = ()
