"""Reading and writing by index."""

from __future__ import annotations

from tinycore.tensor.scans import Scans


class Indexing(Scans):
    __slots__ = ()
