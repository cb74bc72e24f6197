"""Convolution and pooling, in any number of dimensions."""

from __future__ import annotations

from tinycore.tensor.linear import Linear


class Convolution(Linear):
    __slots__ = ()
