"""Running totals of the work done."""

from __future__ import annotations

from collections import Counter
from typing import ClassVar


class GlobalCounters:
    """Totals over all devices and threads. Ops and bytes are estimates from each kernel's loops."""

    kernel_count = 0
    """Kernels that have run."""
    global_ops = 0
    """Their arithmetic operations."""
    global_mem = 0
    """The bytes that they read and wrote."""
    time_sum_s = 0.0
    """Their seconds, counted only while kernels are timed, as under DEBUG=2."""
    mem_used = 0
    """Bytes in live buffers, mapped files aside. `reset` leaves it alone."""
    bytes_received: ClassVar[Counter[str]] = Counter()
    """By device, the bytes that were copied to it from other devices."""

    @staticmethod
    def reset() -> None:
        """Set the totals of work to zero."""
        GlobalCounters.kernel_count = GlobalCounters.global_ops = GlobalCounters.global_mem = 0
        GlobalCounters.time_sum_s = 0.0
        GlobalCounters.bytes_received.clear()
