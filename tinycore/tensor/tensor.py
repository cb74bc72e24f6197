"""Tensor. Its methods are in one class a topic, each built on the last, from `storage.py` up."""

from __future__ import annotations

from tinycore.tensor.interchange import Interchange


class Tensor(Interchange):
    """An array whose operations are recorded, and are compiled and run when a result is needed."""

    __slots__ = ()
