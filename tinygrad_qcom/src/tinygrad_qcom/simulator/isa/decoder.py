"""Turns machine code into closures, once, by way of the text of Mesa's disassembler."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tinygrad_qcom.compiler.mesa import disassemble
from tinygrad_qcom.simulator.isa import accesses, arithmetic
from tinygrad_qcom.simulator.isa.fibers import Fibers, Step
from tinygrad_qcom.simulator.isa.operands import Operands
from tinygrad_qcom.simulator.memory import Array, SimulatorError

_LINE = re.compile(r"((?:\(\w+\) ?)*)([\w.]+) ?(.*)")
# These order the pipeline. Mesa sets them, and instructions here finish at once.
_TIMING = re.compile(r"sy|ss|jp|ul|nop\d|rpt\d")
_JUMPS = frozenset({"jump", "br", "braa", "brao", "bany", "ball", "getone"})


class Block(NamedTuple):
    steps: list[tuple[int, Step]]
    """Each with the number of its instruction."""
    following: int | None
    """None after `end`."""
    condition: Callable[[Fibers], Array] | None = None
    target: int = 0


class Code(NamedTuple):
    lines: list[str]
    blocks: dict[int, Block]
    registers: frozenset[int]
    constants: frozenset[int]


def _predicate(operands: Operands, word: str) -> Callable[[Fibers], Array]:
    read = operands.reader(word.lstrip("!"))
    return (lambda fibers: read(fibers) == 0) if word[0] == "!" else lambda x: read(x) != 0


def _condition(operands: Operands, name: str, words: Sequence[str]) -> Callable[[Fibers], Array]:
    def among_active(fibers: Fibers, flags: Array) -> Array:
        return flags if fibers.mask is None else flags & fibers.mask

    def elected(fibers: Fibers) -> Array:
        active = fibers.everyone[fibers.active()]
        result = np.zeros(fibers.count, bool)
        result[active[np.unique(fibers.wave[active], return_index=True)[1]]] = True
        return result

    if name == "getone":
        return elected
    first, *rest = (_predicate(operands, word) for word in words)
    return {
        "br": first,
        "braa": lambda x: first(x) & rest[0](x),
        "brao": lambda x: first(x) | rest[0](x),
        "bany": lambda x: x.any_in_wave(among_active(x, first(x))),
        "ball": lambda x: ~x.any_in_wave(among_active(x, ~first(x))),
    }[name]


def _predication(operands: Operands, name: str) -> Step:
    holds = _predicate(operands, "!p0.x" if name == "predf" else "p0.x")

    def step(fibers: Fibers) -> None:
        if name == "prede":
            fibers.mask = fibers.unparked
        else:
            fibers.mask = holds(fibers) & (True if fibers.unparked is None else fibers.unparked)

    return step


def _steps(
    operands: Operands, flags: list[str], name: str, words: list[str], low_word: int
) -> list[Step]:
    repeats = range(1 + sum(int(flag[3:]) for flag in flags if flag.startswith("rpt")))
    name = "".join(f"({flag})" for flag in flags if not _TIMING.fullmatch(flag)) + name
    stem, _, suffix = name.rpartition(".")
    if name in arithmetic.OPERATIONS:
        return [arithmetic.arithmetic(operands, name, words, i) for i in repeats]
    if stem in ("mov", "cov"):
        even, words[0] = "(even)" in words[0], words[0].replace("(even)", "")
        return [arithmetic.move(operands, suffix, words, i, low_word, even) for i in repeats]
    if name in ("swz.u32u32", "swz.u16u16"):
        return [arithmetic.swap(operands, words)]
    if stem in accesses.ACCESSES:
        return [accesses.access(operands, stem, suffix, words)]
    if name == "isam.1d":  # Mesa reads 2D images with it too
        return [accesses.sample(operands, words)]
    if re.fullmatch(r"stib\.b\.typed\.2d\.f(16|32)\.4\.imm", name):
        return [accesses.store_texel(operands, words)]
    if name in ("predt", "predf", "prede"):
        return [_predication(operands, name)]
    if name.split(".")[0] == "bar":
        return [Fibers.check_barrier]
    if name.split(".")[0] in ("nop", "fence"):
        return []
    raise SimulatorError("unknown instruction")


def _parsed(line: str) -> tuple[list[str], str, list[str]]:
    match = _LINE.fullmatch(line.strip())
    if match is None or ";" in line:  # which starts the disassembler's complaints
        return [], line, []
    return re.findall(r"\w+", match[1]), match[2], match[3].split(", ")


@functools.lru_cache(maxsize=1024)
def decode(code: bytes, chip_number: int) -> Code:
    """Only what can be reached is decoded."""
    lines, low_words = disassemble(code, chip_number), memoryview(code).cast("I")[::2]
    parsed, operands = list(map(_parsed, lines)), Operands()
    targets = {
        number: number + int(words[-1].removeprefix("#"))
        for number, (_, name, words) in enumerate(parsed)
        if name in _JUMPS
    }
    starts = set(targets.values())

    def block_at(start: int) -> Block:
        steps: list[tuple[int, Step]] = []
        for number in range(start, len(lines)) if start >= 0 else ():
            flags, name, words = parsed[number]
            if number > start and number in starts:
                return Block(steps, number)
            if name in ("end", "jump"):
                return Block(steps, targets.get(number))
            try:
                if name in _JUMPS:
                    condition = _condition(operands, name, words[:-1])
                    return Block(steps, number + 1, condition, targets[number])
                made = _steps(operands, flags, name, words, low_words[number])
            except SimulatorError as error:
                raise SimulatorError(f"instruction {number}, `{lines[number]}`: {error}") from None
            steps += [(number, step) for step in made]
        raise SimulatorError("the shader runs past the end of its code")

    blocks: dict[int, Block] = {}
    pending: list[int | None] = [0]
    while pending:
        if (start := pending.pop()) is not None and start not in blocks:
            blocks[start] = block_at(start)
            pending += [blocks[start].following, blocks[start].target]
    return Code(lines, blocks, frozenset(operands.registers), frozenset(operands.constants))
