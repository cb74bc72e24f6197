"""Running reductions and sorting."""

from __future__ import annotations

from tinycore.tensor.convolution import Convolution


class Scans(Convolution):
    __slots__ = ()
