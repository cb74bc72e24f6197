"""Command packets: type 4 writes registers, and type 7 is an operation."""

from __future__ import annotations

import struct
from enum import IntEnum

from tinygrad_qcom.driver.abi.registers import REGISTERS, pack

TICKS_PER_SECOND = 19_200_000
LONGEST_BUFFER = (1 << 20) - 1
"""In words."""


class Opcode(IntEnum):
    """Each is CP_ and its name in `adreno_pm4.xml`."""

    WAIT_MEM_WRITES = 0x12
    WAIT_MEM_GTE = 0x14
    WAIT_FOR_IDLE = 0x26
    EXEC_CS = 0x33
    LOAD_STATE6_FRAG = 0x34
    MEM_WRITE = 0x3D
    REG_TO_MEM = 0x3E
    INDIRECT_BUFFER = 0x3F
    EVENT_WRITE = 0x46
    SET_MARKER = 0x65


def _parity(value: int) -> int:
    return ~value.bit_count() & 1


def type4_header(offset: int, count: int) -> int:
    return 4 << 28 | _parity(offset) << 27 | offset << 8 | _parity(count) << 7 | count


def type7_header(opcode: int, count: int) -> int:
    return 7 << 28 | _parity(opcode) << 23 | opcode << 16 | _parity(count) << 15 | count


def words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)


def halves(address: int) -> tuple[int, int]:
    return address & 0xFFFFFFFF, address >> 32


def write(name: str, value: int = 0, **fields: int | str) -> bytes:
    offset, _, count = REGISTERS[name]
    return words(type4_header(offset, count), *halves(value | pack(name, **fields))[:count])


def packet(opcode: Opcode, *payload: int) -> bytes:
    return words(type7_header(opcode, len(payload)), *payload)


def event(name: str, *payload: int) -> bytes:
    return packet(Opcode.EVENT_WRITE, pack("CP_EVENT_WRITE_0", EVENT=name), *payload)


def state_loader(block: str, kind: str, units: int, first: int = 0) -> bytes:
    """A packet that loads state from memory, but for the address with which it ends."""
    fields = pack(
        "CP_LOAD_STATE6_0",
        DST_OFF=first,
        STATE_TYPE=kind,
        STATE_SRC="SS6_INDIRECT",
        STATE_BLOCK=block,
        NUM_UNIT=units,
    )
    return packet(Opcode.LOAD_STATE6_FRAG, fields, 0, 0)[:-8]
