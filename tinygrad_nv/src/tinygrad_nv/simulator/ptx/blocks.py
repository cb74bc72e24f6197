"""Turns an entry into basic blocks of ready steps.

A register that lives within one basic block shares its slot with others. That frees its array
early, and spares keeping its old value for threads that are elsewhere.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tinygrad_nv.simulator.ptx import (  # noqa: F401 (they fill the table)
    collectives,
    conversions,
    floats,
    integers,
    matrices,
    transfers,
)
from tinygrad_nv.simulator.ptx.errors import SimulatorError
from tinygrad_nv.simulator.ptx.operands import SPECIAL, Operands, Reader
from tinygrad_nv.simulator.ptx.parser import NAME, Statement
from tinygrad_nv.simulator.ptx.table import builder
from tinygrad_nv.simulator.ptx.threads import Step, Threads

_JUMPS = ("bra", "bra.uni", "ret", "exit")
_OF_WARP = ("shfl.", "vote.", "mma.", "wmma.", "ldmatrix.")
_OF_BLOCK = ("bar.", "barrier.")


@dataclass
class BasicBlock:
    statements: Sequence[Statement]
    meets: str = ""
    """Who must be here together before it starts: a "warp", a "block", or nobody."""
    steps: list[Step] = field(default_factory=list)
    lasting: tuple[int, ...] = ()
    """The slots that it writes and that outlive it."""
    target: int = 0
    """The next block, or the one it branches to if there is a condition. Past the last is out."""
    condition: Reader | None = None


def _meets(statement: Statement) -> str:
    opcode = statement.opcode
    return "warp" if opcode.startswith(_OF_WARP) else "block" * opcode.startswith(_OF_BLOCK)


def _boundaries(statements: Sequence[Statement], labels: Sequence[int]) -> list[int]:
    starts = {0, len(statements), *labels}
    together = False
    for position, statement in enumerate(statements):
        together &= position not in starts
        meets = _meets(statement)
        if meets == "block" or (meets and not together):
            starts.add(position)
            together = True
        if statement.opcode in _JUMPS:
            starts.add(position + 1)
    return sorted(starts)


def _mentions(file: Operands, statement: Statement) -> tuple[list[str], list[str]]:
    """The registers that it writes, and those that it reads."""
    operands = statement.operands
    writes = bool(operands) and operands[0][0] != "[" and _meets(statement) != "block"
    written, read = (
        [name for name in NAME.findall(" ".join(part)) if file.declared(name) is not None]
        for part in (operands[:writes], (statement.guard, *operands[writes:]))
    )
    return written, read


def _guarded(step: Step, guard: Reader, slots: tuple[int, ...]) -> Step:
    def guarded(threads: Threads) -> None:
        outer, flags = threads.mask, guard(threads)
        inner = flags if outer is None else flags & outer
        if (count := np.count_nonzero(inner)) == len(inner):
            step(threads)
        elif count:
            before = [threads.registers[slot] for slot in slots]
            threads.mask = inner
            step(threads)
            threads.keep_inactive(slots, before)
            threads.mask = outer

    return guarded


def _share_slots(
    file: Operands, mentions: Sequence[tuple[list[str], list[str]]], starts: Sequence[int]
) -> set[str]:
    """Gives slots to the registers that live within one block, and returns their names."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    lasting = set(SPECIAL)
    for start, end in itertools.pairwise(starts):
        for position in range(start, end):
            written, read = mentions[position]
            needed = read + written if file.entry.statements[position].guard else read
            lasting.update(name for name in needed if first.get(name, -1) < start)
            for name in written + read:
                if first.setdefault(name, position) < start:
                    lasting.add(name)
                last[name] = position
    free: list[int] = []
    for position, (written, read) in enumerate(mentions):
        for name in written:
            if name not in lasting and name not in file.slots:
                file.slots[name] = free.pop() if free else file.new_slot()
        ended = {name for name in written + read if last[name] == position} - lasting
        free += sorted(file.slots[name] for name in ended)
    return first.keys() - lasting


def build_blocks(file: Operands) -> list[BasicBlock]:
    entry = file.entry
    starts = _boundaries(entry.statements, list(entry.labels.values()))
    numbers = {start: number for number, start in enumerate(starts)}
    mentions = [_mentions(file, statement) for statement in entry.statements]
    brief = _share_slots(file, mentions, starts)
    blocks = []
    for start, end in itertools.pairwise(starts):
        block = BasicBlock(entry.statements[start:end], _meets(entry.statements[start]))
        block.target = numbers[end]
        for statement, (written, _) in zip(block.statements, mentions[start:end]):
            guard, opcode, operands = statement
            try:
                condition = file.reader(guard, "pred") if guard else None
                if opcode in _JUMPS:
                    goal = entry.labels[operands[0]] if operands else starts[-1]
                    block.target, block.condition = numbers[goal], condition
                    continue
                step = builder(opcode)(file, operands)
            except (SimulatorError, LookupError, ValueError) as error:
                reason = error if isinstance(error, SimulatorError) else "its operands are wrong"
                raise SimulatorError(f"{entry.name}: `{statement}`: {reason}") from error
            if condition is not None:
                step = _guarded(step, condition, tuple(map(file.register, written)))
            block.steps.append(step)
        changed = {name for written, _ in mentions[start:end] for name in written}
        block.lasting = tuple(map(file.register, changed - brief))
        blocks.append(block)
    return blocks
