"""Tensors made from nothing: filled, counted and spaced."""

from __future__ import annotations

from tinycore.tensor.movement import Movement


class Creation(Movement):
    __slots__ = ()
