"""Binds the operands of an instruction to slots of the register file, once, before it runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from tinygrad_nv.simulator.ptx.errors import SimulatorError
from tinygrad_nv.simulator.ptx.numbers import TYPES, UNSIGNED, Array
from tinygrad_nv.simulator.ptx.parser import Entry
from tinygrad_nv.simulator.ptx.threads import Step, Threads

SPECIAL = {f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"}
SPECIAL.add("%laneid")
Reader = Callable[[Threads], Array]
Writer = Callable[[Threads, Array], None]

_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\w+))?\]")
_UNWRITTEN = {size: np.full(size, 0xCD, np.uint8).view(kind) for size, kind in UNSIGNED.items()}


def elements(operand: str) -> list[str]:
    """Those of a vector in braces, or the operand itself."""
    return operand.strip("{}").split(",")


def integer(text: str) -> int:
    try:
        return int(text.rstrip("U"), 0)
    except ValueError:
        raise SimulatorError(f"`{text}` is no register, variable or number") from None


def _literal(text: str, dtype: np.dtype) -> Array:
    if text[:2] in ("0f", "0F", "0d", "0D"):
        size = 4 if text[1] in "fF" else 8
        value = np.array([int(text[2:], 16)], UNSIGNED[size])
        return value if size == dtype.itemsize else value.view(f"f{size}").astype(dtype)
    if dtype.kind == "b":
        return np.array([bool(integer(text))])
    if dtype.kind == "f" and "." in text:
        return np.array([float(text)], dtype)
    return np.array([integer(text) % (1 << 8 * dtype.itemsize)], UNSIGNED[dtype.itemsize])


class Operands:
    """The register file of one entry. Constants have slots too."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.initial: list[Array] = []
        self.slots: dict[str, int] = {}
        self.narrowest_shared = 16
        """The fewest bytes that any instruction moves to or from shared memory."""
        self._constants: dict[tuple[str, np.dtype], int] = {}
        self._variables = entry.shared.places | entry.local.places | entry.parameters.places

    def declared(self, name: str) -> np.dtype | None:
        """The type of a register; None for anything else."""
        types = self.entry.registers
        if kind := types.get(name) or types.get(name.rstrip("0123456789")):
            return TYPES[kind]
        return TYPES["u32"] if name in SPECIAL else None

    def new_slot(self, value: Array = _UNWRITTEN[1]) -> int:
        self.initial.append(value)
        return len(self.initial) - 1

    def register(self, name: str) -> int:
        if (slot := self.slots.get(name)) is None:
            if (dtype := self.declared(name)) is None:
                raise SimulatorError(f"`{name}` is not a register")
            unwritten = np.array([True]) if dtype.kind == "b" else _UNWRITTEN[dtype.itemsize]
            slot = self.slots[name] = self.new_slot(unwritten)
        return slot

    def slot(self, operand: str, dtype: np.dtype) -> int:
        """Of a register that has the size of `dtype`, or of a constant of that type."""
        if (declared := self.declared(operand)) is not None:
            if declared.itemsize != dtype.itemsize:
                raise SimulatorError(f"`{operand}` does not have {8 * dtype.itemsize} bits")
            return self.register(operand)
        if (operand, dtype) not in self._constants:
            text = str(self._variables[operand][0]) if operand in self._variables else operand
            self._constants[operand, dtype] = self.new_slot(_literal(text, dtype))
        return self._constants[operand, dtype]

    def reader(self, operand: str, kind: str) -> Reader:
        """A register that is wider than `kind` gives its low bits."""
        dtype = TYPES[kind]
        if operand[0] == "!":
            plain = self.reader(operand[1:], kind)
            return lambda threads: ~plain(threads)
        declared = self.declared(operand)
        if declared is not None and declared.itemsize > dtype.itemsize:
            slot, wide = self.register(operand), UNSIGNED[declared.itemsize]
            narrow = UNSIGNED[dtype.itemsize]
            return lambda threads: threads.registers[slot].view(wide).astype(narrow).view(dtype)
        slot = self.slot(operand, dtype)
        return lambda threads: threads.registers[slot].view(dtype)

    def writer(self, operand: str, kind: str) -> Writer:
        """A register that is wider than `kind` gets the value extended, with its sign if any."""
        if operand == "_":
            return lambda threads, values: None
        slot, dtype, declared = self.register(operand), TYPES[kind], self.declared(operand)
        if declared is None or declared.itemsize < dtype.itemsize:
            raise SimulatorError(f"`{operand}` cannot hold {8 * dtype.itemsize} bits")
        narrow = dtype if dtype.kind in "ib" else UNSIGNED[dtype.itemsize]
        wide = dtype if dtype.kind == "b" else UNSIGNED[declared.itemsize]

        def write(threads: Threads, values: Array) -> None:
            threads.registers[slot] = values.view(narrow).astype(wide, copy=False)

        return write

    def split_address(self, operand: str) -> tuple[str, int]:
        if (match := _ADDRESS.fullmatch(operand)) is None:
            raise SimulatorError(f"`{operand}` is not an address")
        return match[1], integer(match[2] or "0")

    def address(self, operand: str, space: str, width: int) -> Reader:
        """For accesses of `width` bytes. A sum wraps at the size of its register."""
        if space in ("", "shared"):
            self.narrowest_shared = min(self.narrowest_shared, width)
        base, offset = self.split_address(operand)
        declared = self.declared(base)
        size = 8 if declared is None else declared.itemsize
        read, distance = self.reader(base, f"u{8 * size}"), _literal(str(offset), UNSIGNED[size])
        if not offset and size == 8:
            return read
        return lambda threads: (read(threads) + distance).astype(np.uint64, copy=False)

    def compute(
        self, operands: Sequence[str], function: Callable[..., Array], result: str, *sources: str
    ) -> Step:
        """The step that gives the first operand `function` of the others, read as `sources`."""
        if len(operands) != len(sources) + 1:
            raise SimulatorError(f"it takes {len(sources) + 1} operands")
        self.register(operands[0])
        out, types = self.slot(operands[0], TYPES[result]), [TYPES[kind] for kind in sources]
        slots = [self.slot(operand, dtype) for operand, dtype in zip(operands[1:], types)]
        if len(slots) == 2:  # the most common case by far
            (a, b), (a_type, b_type) = slots, types

            def binary(threads: Threads) -> None:
                file = threads.registers
                file[out] = function(file[a].view(a_type), file[b].view(b_type))

            return binary
        typed = list(zip(slots, types))

        def step(threads: Threads) -> None:
            file = threads.registers
            file[out] = function(*[file[slot].view(dtype) for slot, dtype in typed])

        return step
