"""Views: other shapes and orders of the same elements, and writes through them."""

from __future__ import annotations

from tinycore.tensor.host import HostData


class Movement(HostData):
    __slots__ = ()
