"""Operands, as Mesa's disassembler writes them, turned into functions that read and write."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_qcom.simulator.isa.fibers import FIRST_SHARED, PREDICATE, Fibers
from tinygrad_qcom.simulator.memory import Array, SimulatorError

Reader = Callable[[Fibers], Array]
Writer = Callable[[Fibers, Array], None]

_OPERAND = re.compile(r"((?:\((?:neg|abs|absneg|r|last)\))*)(.*)")
_REGISTER = re.compile(r"(h?)([rcp])(\d+)\.([xyzw])")
_TABLE = {
    **{text: float(text) for text in ("0.0", "0.5", "1.0", "2.0", "4.0")},
    "e": math.e,
    "pi": math.pi,
    "1/pi": 1 / math.pi,
    "1/log2(e)": math.log(2),
    "log2(e)": 1 / math.log(2),
    "1/log2(10)": math.log10(2),
    "log2(10)": math.log2(10),
}
_LAST_SHARED = 56 * 4


def dtype_of(kind: str, half: bool) -> Any:
    """`kind` is the letter of an instruction: f, s, u or b."""
    return np.dtype({"f": "f", "s": "i"}.get(kind, "u") + ("2" if half else "4"))


def is_half(operand: str) -> bool:
    return _split(operand)[1].startswith("h")


def _split(operand: str) -> tuple[str, str]:
    match = _OPERAND.fullmatch(operand)
    assert match is not None
    return match[1], match[2]


def toward_zero(exact: Array, dtype: Any) -> Array:
    """`exact` is in a type that is wider than the float type `dtype`."""
    nearest = exact.astype(dtype)
    return np.where(np.abs(nearest) > np.abs(exact), np.nextafter(nearest, dtype.type(0)), nearest)


class Operands:
    """Makes readers and writers, and notes which registers and constants they reach."""

    def __init__(self) -> None:
        self.registers: set[int] = set()
        self.constants: set[int] = set()

    def _register(self, text: str, step: int) -> tuple[int, int | None]:
        """The number of the full register, and which half of it if only one."""
        match = _REGISTER.fullmatch(text)
        if match is None or match[2] == "c":
            raise SimulatorError(f"unknown register {text}")
        number, part = 4 * int(match[3]) + "xyzw".index(match[4]) + step, None
        if match[2] == "p":
            number += PREDICATE
        elif number >= _LAST_SHARED:
            raise SimulatorError(f"unknown register {text}")
        elif match[1]:  # two half registers lie in each full one
            first = FIRST_SHARED if number >= FIRST_SHARED else 0
            number, part = first + (number - first) // 2, number % 2
        self.registers.add(number)
        return number, part

    def _plain(self, text: str, kind: str, step: int) -> Reader:
        dtype, match = dtype_of(kind, text[0] == "h"), _REGISTER.fullmatch(text)
        if match is None:
            bare = text.removeprefix("h")
            bare = bare[1:-1] if bare[0] == "(" else bare
            if bare in _TABLE:
                value = np.array([_TABLE[bare]], dtype_of("f", text[0] == "h")).view(dtype)
            elif re.fullmatch(r"-?\d+", bare):
                value = np.array([int(bare)]).astype(f"i{dtype.itemsize}").view(dtype)
            else:
                raise SimulatorError(f"unknown operand {text}")
            return lambda fibers: value
        if match[2] == "c":
            at = 4 * int(match[3]) + "xyzw".index(match[4]) + step
            self.constants.add(at)
            whole = dtype_of(kind, False)
            if match[1]:  # a constant is always a word, and is demoted as it is read
                return lambda fibers: fibers.constants[at : at + 1].view(whole).astype(dtype)
            return lambda fibers: fibers.constants[at : at + 1].view(whole)
        number, part = self._register(text, step)
        if part is not None:
            return lambda fibers: fibers.halves[number, part].view(dtype)
        if dtype == np.uint32:
            return lambda fibers: fibers.full[number]
        return lambda fibers: fibers.full[number].view(dtype)

    def reader(self, operand: str, kind: str = "u", repeat: int = 0, step: int = 0) -> Reader:
        """`repeat` moves it on only if it is marked (r), and `step` always does."""
        flags, text = _split(operand)
        read = self._plain(text, kind, step + repeat * ("(r)" in flags))
        if "absneg" in flags:
            return lambda fibers: -np.abs(read(fibers))
        if "abs" in flags:
            return lambda fibers: np.abs(read(fibers))
        if "neg" in flags:  # for bitwise instructions, the same bit inverts
            return (lambda fibers: ~read(fibers)) if kind == "b" else lambda fibers: -read(fibers)
        return read

    def storage(self, operand: str, step: int = 0) -> Reader:
        """The register itself, for a load to write into."""
        if self._register(operand, step)[0] >= FIRST_SHARED:
            raise SimulatorError(f"{operand} cannot take a load")
        return self._plain(operand, "u", step)

    def writer(self, operand: str, step: int = 0) -> Writer:
        """It takes unsigned bits, and keeps the low ones or extends them with zeros."""
        text = _split(operand)[1]
        number, _ = self._register(text, step)
        register = self._plain(text, "u", step)
        if FIRST_SHARED <= number < _LAST_SHARED:
            return lambda fibers, values: fibers.write_shared(register(fibers), values)

        def write(fibers: Fibers, values: Array) -> None:
            if fibers.mask is None:
                register(fibers)[:] = values
            else:
                np.copyto(register(fibers), values, "unsafe", fibers.mask)

        return write
