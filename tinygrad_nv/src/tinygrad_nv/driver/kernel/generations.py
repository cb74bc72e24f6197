"""What differs between generations of GPU: classes, the QMD, and the head of constant bank 0."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad_nv.driver.kernel import numbers as nv


class BankHead(NamedTuple):
    """Where code from ptxas looks in bank 0 for what CUDA's driver would have put there."""

    block: int
    grid: int
    local_window: int
    stack_top: int
    shared_window: int | None
    """None where the code reads it from a register."""


_BEFORE_HOPPER = BankHead(0, 0xC, 0x20, 0x28, 0x18)
_HOPPER = BankHead(0, 0xC, 0x20, 0x28, None)
_BLACKWELL = BankHead(0x360, 0x370, 0x2F8, 0x37C, None)


class Generation(NamedTuple):
    compute: int
    copy: int
    channel: int
    usermode: int
    qmd_version: tuple[int, int]
    bank_head: BankHead
    shared_kib: tuple[int, ...]
    """The sizes that a multiprocessor's shared memory can have, by the CUDA programming guide."""


_TO_100 = (0, 8, 16, 32, 64, 100)
_TO_228 = (*_TO_100, 132, 164, 196, 228)

# fmt: off
GENERATIONS = {
    "TU102": Generation(
        nv.TURING_COMPUTE_A, nv.TURING_DMA_COPY_A, nv.TURING_CHANNEL_GPFIFO_A,
        nv.TURING_USERMODE_A, (2, 2), _BEFORE_HOPPER, (32, 64)),
    "GA100": Generation(
        nv.AMPERE_COMPUTE_A, nv.AMPERE_DMA_COPY_A, nv.AMPERE_CHANNEL_GPFIFO_A,
        nv.TURING_USERMODE_A, (3, 0), _BEFORE_HOPPER, (*_TO_100, 132, 164)),
    "GA102": Generation(
        nv.AMPERE_COMPUTE_B, nv.AMPERE_DMA_COPY_B, nv.AMPERE_CHANNEL_GPFIFO_A,
        nv.TURING_USERMODE_A, (3, 0), _BEFORE_HOPPER, _TO_100),
    "AD102": Generation(
        nv.ADA_COMPUTE_A, nv.AMPERE_DMA_COPY_B, nv.AMPERE_CHANNEL_GPFIFO_A,
        nv.TURING_USERMODE_A, (3, 0), _BEFORE_HOPPER, _TO_100),
    "GH100": Generation(
        nv.HOPPER_COMPUTE_A, nv.HOPPER_DMA_COPY_A, nv.HOPPER_CHANNEL_GPFIFO_A,
        nv.HOPPER_USERMODE_A, (4, 0), _HOPPER, _TO_228),
    "GB100": Generation(
        nv.BLACKWELL_COMPUTE_A, nv.BLACKWELL_DMA_COPY_A, nv.BLACKWELL_CHANNEL_GPFIFO_A,
        nv.HOPPER_USERMODE_A, (5, 0), _BLACKWELL, _TO_228),
    "GB202": Generation(
        nv.BLACKWELL_COMPUTE_B, nv.BLACKWELL_DMA_COPY_B, nv.BLACKWELL_CHANNEL_GPFIFO_B,
        nv.HOPPER_USERMODE_A, (5, 0), _BLACKWELL, _TO_100),
}
"""By the name of each one's largest chip."""
# fmt: on


def architecture_of(sm_version: int) -> str:
    """The target of ptxas for what the driver reports. Two chips report a number of their own."""
    odd = {nv.NV2080_CTRL_GR_INFO_SM_VERSION_8_02: 80, nv.NV2080_CTRL_GR_INFO_SM_VERSION_10_04: 120}
    return f"sm_{odd.get(sm_version, (sm_version >> 8) * 10 + (sm_version & 0xFF))}"
