"""The methods that ask for gradients."""

from __future__ import annotations

from tinycore.tensor.protocols import Protocols


class Autograd(Protocols):
    __slots__ = ()
