"""Instructions that work on the parts of a register at once, and those of mixed precision."""

from __future__ import annotations

import re

import numpy as np

from tinygrad_amd.simulator.isa import operands as access
from tinygrad_amd.simulator.isa.arithmetic import clamped, operation_named
from tinygrad_amd.simulator.isa.decoder import Instruction, Operand
from tinygrad_amd.simulator.isa.errors import SimulatorError
from tinygrad_amd.simulator.isa.operands import Reader
from tinygrad_amd.simulator.isa.rounding import fused
from tinygrad_amd.simulator.isa.waves import Step, Waves


def _part(operand: Operand, kind: str, high: int) -> Operand:
    """One of the two values in a packed operand."""
    if operand.file != "constant":
        if kind[1:] == "16":
            return operand._replace(half=high)
        return operand._replace(number=operand.number + high)
    value = operand.value
    if isinstance(value, float):
        value = int(access.constant_bits(value, kind if kind == "f16" else "f32")[0, 0])
    return operand._replace(value=value >> int(kind[1:]) * high)


def _readers(instruction: Instruction, kinds: tuple[str, ...], high: int) -> list[Reader]:
    """The sources of the low or of the high result."""
    sources = instruction.operands[1:] + instruction.operands[:1]
    selected = instruction.bits("op_sel_hi", 1) if high else instruction.bits("op_sel")
    negated = instruction.bits("neg_hi" if high else "neg_lo")
    return [
        access.reader(_part(operand, kind, half)._replace(modifiers=("neg",) * negate), kind)
        for operand, kind, half, negate in zip(sources, kinds, selected, negated)
    ]


def build_packed(instruction: Instruction) -> Step:
    instruction.allow("op_sel", "op_sel_hi", "neg_lo", "neg_hi", "clamp")
    operation = operation_named(instruction.name.replace("v_pk_", "v_"))
    function, kind = operation.function, operation.results[0]
    if "clamp" in instruction.modifiers:
        function = clamped(function, kind)
    if instruction.name == "v_pk_mov_b32":
        low, high = ([read] for read in _readers(instruction, (kind, kind), 0))
    else:
        kinds = tuple(source.lstrip("=") for source in operation.sources)
        low, high = _readers(instruction, kinds, 0), _readers(instruction, kinds, 1)
    put_low, put_high = (
        access.writer(_part(instruction.operands[0], kind, x), kind) for x in (0, 1)
    )

    def step(waves: Waves) -> None:
        second = function(*[read(waves) for read in high])
        put_low(waves, function(*[read(waves) for read in low]))
        put_high(waves, second)

    return step


def build_dot(instruction: Instruction) -> Step:
    """Sums of products of packed integers. In the `iu` form, `neg_lo` marks the signed factors."""
    if not (found := re.fullmatch(r"v_dot[24]c?_[iu]32_(i|u|iu)(8|16)", instruction.name)):
        raise SimulatorError("the instruction is unknown to the simulator")
    signs, bits = found[1], int(found[2])
    instruction.allow(*["neg_lo"] * (signs == "iu"))
    signed = instruction.bits("neg_lo") if signs == "iu" else [signs == "i"] * 2
    kinds = [f"{'ui'[x]}{bits // 8}" for x in signed]
    result, *sources = instruction.operands
    a, b, start = (access.reader(x, "u32") for x in [*sources, result][:3])
    write = access.writer(result, "u32")

    def step(waves: Waves) -> None:
        left, right, total = a(waves), b(waves), start(waves).astype(np.int64)
        for shift in range(0, 32, bits):
            product = (left >> shift).astype(kinds[0]).astype(np.int64)
            total = total + product * (right >> shift).astype(kinds[1])
        write(waves, total)

    return step


def build_mixed(instruction: Instruction) -> Step:
    """`op_sel_hi` marks the sources that are float16, and `op_sel` their halves."""
    instruction.allow("op_sel", "op_sel_hi", "clamp")
    result, *sources = instruction.operands
    readers = [
        access.reader(_part(operand, "f16", half), "f16")
        if narrow
        else access.reader(operand, "f32")
        for operand, narrow, half in zip(
            sources, instruction.bits("op_sel_hi"), instruction.bits("op_sel")
        )
    ]
    function = clamped(fused, "f32") if "clamp" in instruction.modifiers else fused
    if instruction.name.endswith("f32"):
        write = access.writer(result, "f32")
    else:
        write = access.writer(result._replace(half=int("mixhi" in instruction.name)), "f16")
    return lambda waves: write(waves, function(*[x(waves).astype(np.float32) for x in readers]))
