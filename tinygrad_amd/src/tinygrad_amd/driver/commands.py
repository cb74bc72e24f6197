"""Sequences of PM4 packets, for both kinds of compute queue and for thread traces."""

from __future__ import annotations

import functools
import struct

from tinygrad_amd.driver.abi import pm4
from tinygrad_amd.driver.abi.layouts import Register
from tinygrad_amd.driver.abi.pm4 import Choice, Event

FINISH_KERNELS = pm4.EVENT_WRITE(
    EVENT_TYPE=Event.CS_PARTIAL_FLUSH, EVENT_INDEX=Choice.CS_PARTIAL_FLUSH
)


def words_of(address: int) -> tuple[int, int]:
    return address & 0xFFFFFFFF, address >> 32


def set_registers(first: Register, *values: int) -> bytes:
    """Set `first` and those that follow it."""
    opcode, start = pm4.SET_SH_REG, pm4.SET_SH_REG_START
    if first.address >= pm4.SET_UCONFIG_REG_START:
        opcode, start = pm4.SET_UCONFIG_REG, pm4.SET_UCONFIG_REG_START
    header = pm4.header(opcode, 2 + len(values))
    return struct.pack(f"<{2 + len(values)}I", header, first.address - start, *values)


@functools.cache
def invalidate(generation: int, everything: bool) -> bytes:
    """Drop the compute units' data caches; with `everything`, the L2 and the code caches too."""
    packet, near = pm4.ACQUIRE_MEM, ["GLK_INV", "GLV_INV", "GL1_INV"]
    far = ["GLI_INV", "GLM_WB", "GLM_INV", "GL2_WB", "GL2_INV"]
    if generation == 9:
        packet, near = pm4.ACQUIRE_MEM_CDNA, ["SH_KCACHE_ACTION_ENA", "TCL1_ACTION_ENA"]
        far = ["SH_ICACHE_ACTION_ENA", "TC_ACTION_ENA", "TC_WB_ACTION_ENA"]
    caches = dict.fromkeys(near + far * everything, 1)
    return packet(COHER_SIZE=pm4.EVERYTHING, POLL_INTERVAL=10, **caches)


def wait_for(address: int, value: int) -> bytes:
    return pm4.WAIT_REG_MEM(
        FUNCTION=Choice.GREATER_THAN_OR_EQUAL_REFERENCE_VALUE,
        MEM_SPACE=Choice.MEMORY_SPACE,
        MEM_POLL_ADDR=address,
        REFERENCE=value,
        MASK=0xFFFFFFFF,
        POLL_INTERVAL=4,
        OPTIMIZE_ACE_OFFLOAD_MODE=1,
    )


def store(address: int, value: int, confirm: bool = True) -> bytes:
    return pm4.WRITE_DATA(
        DST_SEL=Choice.MEMORY, WR_CONFIRM=confirm, DST_MEM_ADDR=address, DATA=value
    )


def jump(address: int, nbytes: int) -> bytes:
    return pm4.INDIRECT_BUFFER(IB_BASE=address, IB_SIZE=nbytes // 4, VALID=1)


def on_die(die: int, dies: int, packets: bytes) -> bytes:
    """Every die of a chip runs an AQL queue's PM4, unless it is told otherwise."""
    if dies == 1:
        return packets
    return pm4.PRED_EXEC(EXEC_COUNT=len(packets) // 4, VIRTUAL_XCC_ID_SELECT=1 << die) + packets
