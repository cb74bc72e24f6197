"""The ELF relocations of each machine that do not depend on where a page-aligned image is loaded.

The numbers and fields are from the x86-64 psABI, ELF for the Arm 64-bit Architecture, and LLVM's
User Guide for AMDGPU Backend.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

PAGE_BYTES = 4096


class Relocation(NamedTuple):
    nbytes: int
    """The width of the field that it changes."""
    apply: Callable[[bytearray, int, int], None]
    """Takes the image, the field's offset and the target's. Raises `ValueError` if it cannot."""


class Machine(NamedTuple):
    name: str
    relocations: dict[int, Relocation]


def _signed(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise ValueError("the target is too far away")
    return value & (1 << bits) - 1


def _scaled(value: int, unit: int) -> int:
    if value % unit:
        raise ValueError(f"the target is not aligned to {unit} bytes")
    return value // unit


def _distance(nbytes: int) -> Relocation:
    def apply(code: bytearray, place: int, target: int) -> None:
        field = _signed(target - place, 8 * nbytes)
        code[place : place + nbytes] = field.to_bytes(nbytes, "little")

    return Relocation(nbytes, apply)


def _half_of_distance(shift: int) -> Relocation:
    def apply(code: bytearray, place: int, target: int) -> None:
        code[place : place + 4] = (target - place >> shift & 0xFFFFFFFF).to_bytes(4, "little")

    return Relocation(4, apply)


def _x86_address_without_table(code: bytearray, place: int, target: int) -> None:
    """A table of addresses would depend on the base, so `mov` from it becomes `lea`."""
    move, load_address = 0x8B, 0x8D
    if place < 2 or code[place - 2] != move or code[place - 1] & 0xC7 != 5:
        raise ValueError("it needs a global offset table; make the symbol internal or dso_local")
    code[place - 2] = load_address
    _distance(4).apply(code, place, target)


def _set_bits(code: bytearray, place: int, lowest: int, bits: int, value: int) -> None:
    word = int.from_bytes(code[place : place + 4], "little")
    word = word & ~((1 << bits) - 1 << lowest) | value << lowest
    code[place : place + 4] = word.to_bytes(4, "little")


def _arm_words_away(lowest: int, bits: int) -> Relocation:
    def apply(code: bytearray, place: int, target: int) -> None:
        _set_bits(code, place, lowest, bits, _signed(_scaled(target - place, 4), bits))

    return Relocation(4, apply)


def _arm_address(unit: int) -> Relocation:
    """`adr` counts bytes and `adrp` pages."""

    def apply(code: bytearray, place: int, target: int) -> None:
        field = _signed(target // unit - place // unit, 21)
        _set_bits(code, place, 29, 2, field & 3)
        _set_bits(code, place, 5, 19, field >> 2)

    return Relocation(4, apply)


def _arm_within_page(unit: int) -> Relocation:
    def apply(code: bytearray, place: int, target: int) -> None:
        _set_bits(code, place, 10, 12, _scaled(target % PAGE_BYTES, unit))

    return Relocation(4, apply)


def _arm_address_without_table(code: bytearray, place: int, target: int) -> None:
    """As on x86-64: `ldr` from the table of addresses becomes `add`."""
    _set_bits(code, place, 22, 10, 0b1001000100)
    _arm_within_page(1).apply(code, place, target)


_X86_64 = {
    2: _distance(4),  # PC32
    4: _distance(4),  # PLT32
    9: Relocation(4, _x86_address_without_table),  # GOTPCREL
    24: _distance(8),  # PC64
    41: Relocation(4, _x86_address_without_table),  # GOTPCRELX
    42: Relocation(4, _x86_address_without_table),  # REX_GOTPCRELX
}
_AARCH64 = {
    260: _distance(8),  # PREL64
    261: _distance(4),  # PREL32
    273: _arm_words_away(5, 19),  # LD_PREL_LO19
    274: _arm_address(1),  # ADR_PREL_LO21
    275: _arm_address(PAGE_BYTES),  # ADR_PREL_PG_HI21
    277: _arm_within_page(1),  # ADD_ABS_LO12_NC
    278: _arm_within_page(1),  # LDST8_ABS_LO12_NC
    279: _arm_words_away(5, 14),  # TSTBR14
    280: _arm_words_away(5, 19),  # CONDBR19
    282: _arm_words_away(0, 26),  # JUMP26
    283: _arm_words_away(0, 26),  # CALL26
    284: _arm_within_page(2),  # LDST16_ABS_LO12_NC
    285: _arm_within_page(4),  # LDST32_ABS_LO12_NC
    286: _arm_within_page(8),  # LDST64_ABS_LO12_NC
    299: _arm_within_page(16),  # LDST128_ABS_LO12_NC
    311: _arm_address(PAGE_BYTES),  # ADR_GOT_PAGE, pointed at the symbol itself
    312: Relocation(4, _arm_address_without_table),  # LD64_GOT_LO12_NC
}
_AMDGPU = {
    4: _distance(4),  # REL32
    5: _distance(8),  # REL64
    10: _half_of_distance(0),  # REL32_LO
    11: _half_of_distance(32),  # REL32_HI
}

MACHINES = {
    62: Machine("x86-64", _X86_64),
    183: Machine("AArch64", _AARCH64),
    224: Machine("AMDGPU", _AMDGPU),
}
"""By `e_machine`."""
