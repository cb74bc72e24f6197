"""Matrix products, einsum and attention."""

from __future__ import annotations

from tinycore.tensor.assembly import Assembly


class Linear(Assembly):
    __slots__ = ()
