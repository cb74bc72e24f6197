"""Arithmetic, comparisons and casts, with broadcasting and type promotion."""

from __future__ import annotations

from tinycore.tensor.creation import Creation


class Elementwise(Creation):
    __slots__ = ()
