"""`mov`, `cvt` and `cvta`: the same value in another register, type or address space."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tinygrad_nv.simulator.ptx.errors import SimulatorError
from tinygrad_nv.simulator.ptx.numbers import (
    TO_WHOLE,
    TYPES,
    Array,
    decode,
    encode,
    flush,
    join,
    saturate,
    split,
)
from tinygrad_nv.simulator.ptx.operands import Operands, elements
from tinygrad_nv.simulator.ptx.table import Formula, formula, instruction
from tinygrad_nv.simulator.ptx.threads import WINDOWS, Step, Threads

_INTEGER = r"([su](?:8|16|32|64))"
_FLOAT = r"(f16|bf16|tf32|f32|f64)"


@instruction(r"mov\.([bsuf](?:16|32|64)|pred)")
def _move(file: Operands, operands: Sequence[str], kind: str) -> Step:
    targets, sources = map(elements, operands)
    if len(targets) == len(sources) == 1:
        return file.compute([*targets, *sources], lambda x: x, kind, kind)
    part = f"b{int(kind[1:]) // max(len(targets), len(sources))}"
    if len(sources) > 1:
        return file.compute([*targets, *sources], join, kind, *[part] * len(sources))
    read, writers = file.reader(sources[0], kind), [file.writer(x, part) for x in targets]

    def unpack(threads: Threads) -> None:
        for write, field in zip(writers, split(read(threads), len(writers))):
            write(threads, field)

    return unpack


@formula(r"cvta(\.to)?\.(global|shared|local)\.u64")
def _convert_address(from_generic: str, space: str) -> Formula:
    move, window = np.subtract if from_generic else np.add, np.uint64(WINDOWS[space])
    return lambda address: move(address, window), "u64", ("u64",)


def _converter(
    file: Operands, operands: Sequence[str], new: str, old: str, function: Callable[[Array], Array]
) -> Step:
    write, read = file.writer(operands[0], new), file.reader(operands[1], old)
    return lambda threads: write(threads, function(read(threads)))


@instruction(rf"cvt(\.sat)?\.{_INTEGER}\.{_INTEGER}")
def _resize(file: Operands, operands: Sequence[str], sat: str, new: str, old: str) -> Step:
    dtype, limits = TYPES[new], [np.iinfo(TYPES[kind]) for kind in (new, old)]
    lowest, highest = max(x.min for x in limits), min(x.max for x in limits)
    return _converter(
        file, operands, new, old, lambda x: (x.clip(lowest, highest) if sat else x).astype(dtype)
    )


@instruction(rf"cvt\.(r[nzmp])i(\.ftz)?(?:\.sat)?\.{_INTEGER}\.{_FLOAT}")
def _to_integer(
    file: Operands, operands: Sequence[str], rounding: str, ftz: str, new: str, old: str
) -> Step:
    dtype, limits = TYPES[new], np.iinfo(TYPES[new])
    # The manual: a NaN gives 0, but only the top bit if either side has 64 bits.
    for_nan = np.array([(1 << limits.bits - 1) * ("64" in new + old)], np.uint64).astype(dtype)

    def convert(stored: Array) -> Array:
        values = flush(decode(stored, old), old) if ftz else decode(stored, old)
        whole = TO_WHOLE[rounding](values.astype(np.float64))
        inside = np.maximum(whole, limits.min).astype(dtype)
        return np.where(
            whole != whole, for_nan, np.where(whole >= float(limits.max), limits.max, inside)
        )

    return _converter(file, operands, new, old, convert)


def _sticky(integers: Array) -> Array:
    """As float64, with the bits that do not fit ORed into one for a later rounding to see."""
    if integers.itemsize < 8:
        return integers.astype(np.float64)
    large = np.abs(integers.astype(np.float64)) >= 2.0**53
    coarse = integers >> 12 << 12 | (integers & 0xFFF != 0).astype(integers.dtype) << 11
    return np.where(large, coarse, integers).astype(np.float64)


@instruction(rf"cvt\.(r[nzmp])\.(f16|bf16|f32)\.{_INTEGER}")
@instruction(rf"cvt\.(rn)\.(f64)\.{_INTEGER}")
def _from_integer(
    file: Operands, operands: Sequence[str], rounding: str, new: str, old: str
) -> Step:
    return _converter(
        file, operands, new, old, lambda x: encode(x if new == "f64" else _sticky(x), new, rounding)
    )


@instruction(rf"cvt(?:\.(r[nzmp]|rna)(i)?)?(\.ftz)?(\.sat|\.satfinite)?\.{_FLOAT}\.{_FLOAT}")
def _between_floats(file: Operands, operands: Sequence[str], *modifiers: str) -> Step:
    rounding, to_whole, ftz, sat, new, old = modifiers

    def convert(stored: Array) -> Array:
        values = decode(stored, old)
        values = flush(values, "f32") if ftz else values
        values = TO_WHOLE[rounding](values) if to_whole else values
        values = saturate(values) if sat == ".sat" else values
        return encode(values, new, "rn" if to_whole else rounding or "rn", sat == ".satfinite")

    return _converter(file, operands, new, old, convert)


@formula(r"cvt\.(rn|rz)(\.satfinite)?\.(f16|bf16|e4m3|e5m2)x2\.f32")
def _to_pair(rounding: str, finite: str, new: str) -> Formula:
    if new[0] == "e" and not finite:
        raise SimulatorError("a conversion to an 8-bit float must say .satfinite")

    def convert(high: Array, low: Array) -> Array:
        return join(*(encode(x, new, rounding, bool(finite)) for x in (low, high)))

    return convert, f"{new}x2", ("f32", "f32")


@formula(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def _from_byte_pair(old: str) -> Formula:
    def convert(pair: Array) -> Array:
        return join(*(encode(decode(byte, old), "f16") for byte in split(pair, 2)))

    return convert, "b32", ("b16",)
