"""Elementwise math functions and activations."""

from __future__ import annotations

from tinycore.tensor.elementwise import Elementwise


class Functions(Elementwise):
    __slots__ = ()
