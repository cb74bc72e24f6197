"""Moves, conversions and arithmetic: categories 1 to 4 of Mesa's `ir3-cat*.xml`.

Only what Mesa emits for this package's NIR is here. A subnormal float32 is flushed in every result,
and in the operands of all but additions and multiplications. `rcp` and `sqrt` round correctly,
which the hardware's need not.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_qcom.simulator.isa.fibers import Fibers, Step
from tinygrad_qcom.simulator.isa.operands import Operands, dtype_of, is_half, toward_zero
from tinygrad_qcom.simulator.memory import Array, SimulatorError

_TINY = np.finfo(np.float32).tiny


def flushed(x: Array) -> Array:
    return x * (np.abs(x) >= _TINY) if x.dtype == np.float32 else x


def _amount(shift: Array) -> Array:
    return shift & (8 * shift.itemsize - 1)


def _signed24(x: Array) -> Array:
    return x.astype(np.int32, copy=False) << 8 >> 8


def _low16(x: Array) -> Array:
    return x.astype(np.uint32, copy=False) & 0xFFFF


def _select(a: Array, condition: Array, b: Array) -> Array:
    return np.where(condition, a, b)


def _flushing(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: function(*map(flushed, operands))


def _saturating(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: np.fmin(np.fmax(function(*operands), 0), 1)


_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}

# Each one's kind of operand, and its function.
OPERATIONS: dict[str, tuple[str, Callable[..., Array]]] = {
    "add.f": ("f", operator.add),
    "mul.f": ("f", operator.mul),
    "mad.f32": ("f", lambda a, b, c: a * b + c),  # it rounds twice
    "absneg.f": ("f", lambda a: a),
    "max.f": ("f", _flushing(np.fmax)),
    "min.f": ("f", _flushing(np.fmin)),
    "floor.f": ("f", _flushing(np.floor)),
    "ceil.f": ("f", _flushing(np.ceil)),
    "trunc.f": ("f", _flushing(np.trunc)),
    "rndne.f": ("f", _flushing(np.rint)),
    "sign.f": ("f", _flushing(lambda a: np.where(a == 0, a, np.nan_to_num(np.sign(a))))),
    "rsq": ("f", _flushing(lambda a: 1 / np.sqrt(a))),
    "rcp": ("f", _flushing(np.reciprocal)),
    "sqrt": ("f", _flushing(np.sqrt)),
    "absneg.s": ("s", lambda a: a),
    **{
        f"{name}.{kind}": (kind, function)
        for name, function in (
            ("add", operator.add),
            ("sub", operator.sub),
            ("max", np.maximum),
            ("min", np.minimum),
        )
        for kind in "us"
    },
    **{
        f"cmps.{kind}.{name}": (kind, _flushing(function) if kind == "f" else function)
        for name, function in _COMPARISONS.items()
        for kind in "fus"
    },
    "(sat)add.u": ("u", lambda a, b: a + np.minimum(b, ~a)),
    "(sat)sub.u": ("u", lambda a, b: a - np.minimum(a, b)),
    "and.b": ("b", operator.and_),
    "or.b": ("b", operator.or_),
    "xor.b": ("b", operator.xor),
    "not.b": ("b", operator.invert),
    "shl.b": ("b", lambda a, b: a << _amount(b)),
    "shr.b": ("b", lambda a, b: a >> _amount(b)),
    "ashr.b": ("b", lambda a, b: (a.view(f"i{a.itemsize}") >> _amount(b)).astype(a.dtype)),
    "shrm": ("b", lambda a, b, c: b >> _amount(a) & c),
    "shlm": ("b", lambda a, b, c: b << _amount(a) & c),
    "shrg": ("b", lambda a, b, c: b >> _amount(a) | c),
    "shlg": ("b", lambda a, b, c: b << _amount(a) | c),
    "andg": ("b", lambda a, b, c: b & a | c),
    "mull.u": ("u", lambda a, b: _low16(a) * _low16(b)),
    "madsh.m16": ("u", lambda a, b, c: (_low16(a) * (b >> 16) << 16) + c),
    "mul.s24": ("s", lambda a, b: _signed24(a) * _signed24(b)),
    "mul.u24": ("u", lambda a, b: (a & np.uint32(0xFFFFFF)) * (b & np.uint32(0xFFFFFF))),
    "mad.s24": ("s", lambda a, b, c: _signed24(a) * _signed24(b) + c),
    **{f"sad.s{bits}": ("s", lambda a, b, c: a + b + c) for bits in (16, 32)},
    **{f"sel.b{bits}": ("u", _select) for bits in (16, 32)},
}
OPERATIONS |= {
    f"(sat){name}": (kind, _saturating(function))
    for name, (kind, function) in OPERATIONS.items()
    if kind == "f" and not name.startswith("cmps")
}


def arithmetic(operands: Operands, name: str, words: Sequence[str], repeat: int) -> Step:
    kind, function = OPERATIONS[name]
    write, half = operands.writer(words[0], repeat), is_half(words[0])
    reads = [operands.reader(word, kind, repeat) for word in words[1:]]
    if kind != "f" or name.startswith("cmps"):  # writing extends an integer by its own sign
        return _step(write, function, reads)
    wanted, bits = dtype_of("f", half), dtype_of("u", half)
    if half and not is_half(words[1]):
        return _step(write, lambda *x: toward_zero(function(*x), wanted).view(bits), reads)
    return _step(
        write, lambda *x: flushed(function(*x)).astype(wanted, copy=False).view(bits), reads
    )


def _step(write: Any, function: Callable[..., Array], reads: Sequence[Any]) -> Step:
    if len(reads) == 2:
        first, second = reads
        return lambda fibers: write(fibers, function(first(fibers), second(fibers)))
    return lambda fibers: write(fibers, function(*[read(fibers) for read in reads]))


_TYPES = {
    name: np.dtype(name[0].replace("s", "i") + str(int(name[1:]) // 8))
    for name in ("f16", "f32", "u16", "u32", "s16", "s32")
} | {"u8": np.dtype(np.int8)}  # which extends its sign, for all its name


def _conversion(old: Any, new: Any, even: bool) -> Callable[[Array], Array]:
    def convert(x: Array) -> Array:
        x = flushed(x.astype(old, copy=False))
        if new.kind == "f":
            result = x.astype(new) if even else toward_zero(x.astype(np.float64), new)
            return result.view(f"u{new.itemsize}")
        if old.kind == "f":
            limits = np.iinfo(new)
            x = np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max)
        return x.astype(new).view(f"u{new.itemsize}")

    return convert


def move(
    operands: Operands, types: str, words: Sequence[str], repeat: int, low_word: int, even: bool
) -> Step:
    """`low_word` holds any immediate, which the disassembler would round."""
    cut = max(types.rfind(letter) for letter in "fus")
    if types[:cut] not in _TYPES or types[cut:] not in _TYPES:
        raise SimulatorError(f"unknown types {types}")
    old, new = _TYPES[types[:cut]], _TYPES[types[cut:]]
    write, kind = operands.writer(words[0], repeat), "f" if old.kind == "f" else "u"
    if words[1][-2:-1] == "." and words[1][-1] in "xyzw":
        read = operands.reader(words[1], kind, repeat)
    elif "<" in words[1]:
        raise SimulatorError("relative addressing is unknown")
    else:
        half = old.itemsize < 4
        value = np.array([low_word]).astype(dtype_of("u", half)).view(dtype_of(kind, half))
        read = lambda fibers: value  # noqa: E731
    if old == new:
        bits = dtype_of("u", old.itemsize < 4)
        return lambda fibers: write(fibers, read(fibers).view(bits))
    convert = _conversion(old, new, even)
    return lambda fibers: write(fibers, convert(read(fibers)))


def swap(operands: Operands, words: Sequence[str]) -> Step:
    writes, reads = list(map(operands.writer, words[:2])), list(map(operands.reader, words[2:]))

    def step(fibers: Fibers) -> None:
        for write, values in zip(writes, [read(fibers).copy() for read in reads]):
            write(fibers, values)

    return step
