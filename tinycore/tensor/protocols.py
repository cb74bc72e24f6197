"""What makes a tensor behave as Python and NumPy users expect."""

from __future__ import annotations

from tinycore.tensor.losses import Losses


class Protocols(Losses):
    __slots__ = ()
