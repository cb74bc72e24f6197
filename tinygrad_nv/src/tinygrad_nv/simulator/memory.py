"""What newly allocated memory holds."""

from __future__ import annotations

import mmap

_POISONED_BYTES = 1 << 20


def fresh_memory(nbytes: int) -> mmap.mmap:
    """It starts with bytes that read as NaN, so that nothing can rely on zeros.

    The host gives pages to the rest only as they are touched.
    """
    memory = mmap.mmap(-1, nbytes)
    memory.write(b"\xff" * min(nbytes, _POISONED_BYTES))
    return memory
