"""Builds the functions that read and write an operand as a given type.

A type is `u`, `i` or `f` and a width in bits, or `mask` (a bit for each lane), `scc`, or `k16` (a
signed 16-bit constant).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tinygrad_amd.simulator.isa.decoder import NULL, SCC, Operand
from tinygrad_amd.simulator.isa.errors import SimulatorError
from tinygrad_amd.simulator.isa.memory import Array
from tinygrad_amd.simulator.isa.waves import Waves

Reader = Callable[[Waves], Array]
Writer = Callable[[Waves, Array], None]
TYPES = {f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)}
U16, U32, U64 = TYPES["u16"], TYPES["u32"], TYPES["u64"]


def constant_bits(value: int | float, kind: str) -> Array:
    """A constant as the hardware widens it for an operand of this type."""
    bits = int(kind[1:])
    if isinstance(value, float):
        width = 32 if bits == 16 and kind != "f16" else bits
        value = int(np.array(value, f"f{width // 8}").view(f"u{width // 8}"))
    elif kind == "f64" and 64 < value < 1 << 32:
        value <<= 32
    elif kind == "i64" and 1 << 31 <= value < 1 << 32:
        value -= 1 << 32
    return np.array([[value % (1 << bits)]], f"u{bits // 8}")


def word_reader(operand: Operand, word: int = 0) -> Reader:
    """One of the operand's registers."""
    number = operand.number + word
    if operand.file == "v":
        return lambda waves: waves.v[number]
    if operand.file != "s":
        raise SimulatorError("an operand is not a register")
    number = NULL if operand.number == NULL else number
    return lambda waves: waves.s[number]


def _bits_reader(operand: Operand, kind: str) -> Reader:
    if operand.file == "constant":
        value = constant_bits(operand.value, kind)
        return lambda waves: value
    low = word_reader(operand)
    if kind[1:] == "64":
        high = word_reader(operand, 1)
        return lambda waves: high(waves).astype(U64) << 32 | low(waves)
    if kind[1:] == "32":
        return low
    if operand.half:
        return lambda waves: (low(waves) >> 16).astype(U16)
    return lambda waves: low(waves).astype(U16)


def typed(bits: Reader, kind: str, modifiers: tuple[str, ...]) -> Reader:
    """Takes the reader of an operand's bits, and adds its sign modifiers and its type."""
    dtype, sign = TYPES[kind], 1 << int(kind[1:]) - 1
    keep = sign - 1 if "abs" in modifiers else 2 * sign - 1
    flip = sign if "neg" in modifiers else 0
    if "abs" in modifiers or flip:
        return lambda waves: (bits(waves) & keep ^ flip).view(dtype)
    return bits if dtype.kind == "u" else lambda waves: bits(waves).view(dtype)


def reader(operand: Operand, kind: str) -> Reader:
    if kind == "scc":
        return lambda waves: waves.s[SCC]
    if kind == "mask" and operand.file == "s":
        return lambda waves: waves.mask(operand.number)
    if kind == "mask":
        lanes = (int(operand.value) >> np.arange(64)[None] & 1).astype(bool)
        return lambda waves: lanes[:, : waves.lanes]
    if kind == "k16":
        return reader(
            operand._replace(value=(int(operand.value) & 0xFFFF ^ 0x8000) - 0x8000), "i32"
        )
    return typed(_bits_reader(operand, kind), kind, operand.modifiers)


def word_writer(operand: Operand, word: int = 0) -> Writer:
    number = operand.number + word
    if operand.file == "v":
        return lambda waves, value: waves.set_vector(number, value)
    number = NULL if operand.number == NULL else number
    return lambda waves, value: waves.set_scalar(number, value)


def field_writer(operand: Operand, shift: int, bits: int) -> Writer:
    """Changes some bits of a register, and keeps the others."""
    old, put = word_reader(operand), word_writer(operand)
    field = (1 << bits) - 1 << shift
    others = 0xFFFFFFFF ^ field
    return lambda waves, value: put(waves, value << shift & field | old(waves) & others)


def writer(operand: Operand, kind: str) -> Writer:
    """A 16-bit result clears the high half of its register, unless the operand names a half."""
    if kind == "scc":
        return lambda waves, value: waves.set_scalar(SCC, value)
    if kind == "mask":
        return lambda waves, value: waves.set_mask(operand.number, value)
    dtype, put = TYPES[kind], word_writer(operand)
    if dtype.itemsize == 4:
        return lambda waves, value: put(waves, value.astype(dtype, copy=False).view(U32))
    if dtype.itemsize == 2:
        if operand.half is not None:
            put = field_writer(operand, 16 * operand.half, 16)
        return lambda waves, value: put(
            waves, value.astype(dtype, copy=False).view(U16).astype(U32)
        )
    put_high = word_writer(operand, 1)

    def write(waves: Waves, value: Array) -> None:
        bits = value.astype(dtype, copy=False).view(U64)
        put(waves, bits.astype(U32))
        put_high(waves, (bits >> 32).astype(U32))

    return write
