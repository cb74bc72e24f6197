"""The table of instructions. An opcode is known only if a pattern matches all of its modifiers."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from tinygrad_nv.simulator.ptx.errors import SimulatorError
from tinygrad_nv.simulator.ptx.numbers import Array
from tinygrad_nv.simulator.ptx.operands import Operands
from tinygrad_nv.simulator.ptx.threads import Step

Builder = Callable[[Operands, Sequence[str]], Step]
Formula = tuple[Callable[..., Array], str, Sequence[str]]
"""A function of arrays, the type of its result, and the types of its arguments."""
Build = Callable[..., Step]
Describe = Callable[..., Formula]

_TABLE: list[tuple[str, Callable[..., Builder]]] = []


def instruction(pattern: str) -> Callable[[Build], Build]:
    """Registers `build(file, operands, *groups of the pattern)`. An absent group is empty."""

    def register(build: Build) -> Build:
        _TABLE.append((pattern, lambda *groups: lambda file, given: build(file, given, *groups)))
        return build

    return register


def formula(pattern: str) -> Callable[[Describe], Describe]:
    """Registers `describe(*groups of the pattern)`, for a plain function of registers."""

    def register(describe: Describe) -> Describe:
        def specialize(*groups: str) -> Builder:
            function, result, sources = describe(*groups)
            return lambda file, given: file.compute(given, function, result, *sources)

        _TABLE.append((pattern, specialize))
        return describe

    return register


@functools.cache
def builder(opcode: str) -> Builder:
    for pattern, specialize in _TABLE:
        if match := re.fullmatch(pattern, opcode):
            return specialize(*match.groups(""))
    raise SimulatorError(f"unknown instruction {opcode}")
