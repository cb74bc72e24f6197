"""The packets of the copy engines, as in the kernel's `*_pkt_open.h`. A word of 0 does nothing."""

from __future__ import annotations

from tinygrad_amd.driver.abi.layouts import Packet

MOST_BYTES = 1 << 22
"""In one copy, on every chip."""
MTYPE_UNCACHED, GREATER_OR_EQUAL, FOR_EVER = 3, 5, 0xFFF

COPY_LINEAR = Packet(
    "COPY_LINEAR", 1, 7, COUNT=(1, 0, 22), SRC_ADDR=(3, 0, 64), DST_ADDR=(5, 0, 64)
)
FENCE = Packet("FENCE", 5, 4, MTYPE=(0, 16, 3), ADDR=(1, 0, 64), DATA=(3, 0, 32))
TRAP = Packet("TRAP", 6, 2, INT_CONTEXT=(1, 0, 28))
POLL_REGMEM = Packet(
    "POLL_REGMEM",
    8,
    6,
    FUNC=(0, 28, 3),
    MEM_POLL=(0, 31, 1),
    ADDR=(1, 0, 64),
    VALUE=(3, 0, 32),
    MASK=(4, 0, 32),
    INTERVAL=(5, 0, 16),
    RETRY_COUNT=(5, 16, 12),
)
TIMESTAMP_GET_GLOBAL = Packet("TIMESTAMP_GET_GLOBAL", 13 | 2 << 8, 3, WRITE_ADDR=(1, 0, 64))
GCR = Packet(
    "GCR",
    17 | 1 << 8,
    5,
    GLK_WB=(2, 22, 1),
    GLK_INV=(2, 23, 1),
    GLV_INV=(2, 24, 1),
    GL1_INV=(2, 25, 1),
    GL2_INV=(2, 30, 1),
    GL2_WB=(2, 31, 1),
)
"""Cache control, on RDNA, whose copies pass through the L2. It is in ROCr's `sdma_registers.h`."""
