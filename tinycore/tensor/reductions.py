"""Reductions, and the normalizations made of them."""

from __future__ import annotations

from tinycore.tensor.functions import Functions


class Reductions(Functions):
    __slots__ = ()
