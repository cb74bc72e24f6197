"""Instructions that move values between the lanes of a wave."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tinygrad_amd.simulator.isa import operands as access
from tinygrad_amd.simulator.isa.decoder import EXEC, Instruction
from tinygrad_amd.simulator.isa.errors import SimulatorError
from tinygrad_amd.simulator.isa.memory import Array
from tinygrad_amd.simulator.isa.operands import Reader
from tinygrad_amd.simulator.isa.waves import Step, Waves

_LANES = np.arange(64)
# The lane that each one reads, for the controls of the DPP encoding that are permutations.
_DPP_SOURCES: dict[str, Callable[[Instruction], Array]] = {
    "quad_perm": lambda x: _LANES & ~3 | np.array(x.bits("quad_perm"))[_LANES & 3],
    "row_xmask": lambda x: _LANES ^ x.number("row_xmask"),
    "row_ror": lambda x: _LANES & ~15 | _LANES - x.number("row_ror") & 15,
    "row_mirror": lambda x: _LANES ^ 15,
    "row_half_mirror": lambda x: _LANES ^ 7,
}
DPP_MODIFIERS = (*_DPP_SOURCES, "row_mask", "bank_mask", "bound_ctrl")


def _take(waves: Waves, value: Array, sources: Array) -> Array:
    """A lane that is not active gives 0. `sources` has one row, or one for each wave."""
    value = waves.full(value if waves.active is None else np.where(waves.active, value, 0))
    if len(sources) == 1:
        return value.take(sources[0, : waves.lanes], 1)
    return np.take_along_axis(value, sources, 1)


def from_other_lanes(instruction: Instruction, read: Reader) -> Reader:
    """The first source of an instruction in the DPP encoding."""
    if [instruction.number(x) for x in ("row_mask", "bank_mask", "bound_ctrl")] != [15, 15, 1]:
        raise SimulatorError("DPP is simulated only with full masks and bound_ctrl")
    (control,) = instruction.modifiers.keys() & _DPP_SOURCES.keys()
    sources = _DPP_SOURCES[control](instruction)[None]
    return lambda waves: _take(waves, read(waves), sources)


def _permutation(instruction: Instruction, data: int, sources: Reader) -> Step:
    read, write = access.word_reader(instruction.operands[data]), instruction.operands[0].number
    return lambda waves: waves.set_vector(write, _take(waves, read(waves), sources(waves)))


def _swizzle(instruction: Instruction) -> Step:
    mode, _, amount = (
        instruction.modifiers.get("offset", "").removeprefix("swizzle(").partition(",")
    )
    if mode not in ("SWAP", "REVERSE", "BITMASK_PERM"):
        raise SimulatorError("this pattern is not simulated")
    if mode == "BITMASK_PERM":  # each of five bits is preserved, inverted, 0 or 1
        kept, flipped = (
            int("".join(str(int(x in letters)) for x in amount.strip('"')), 2)
            for letters in ("pi", "i1")
        )
    else:
        kept, flipped = 31, int(amount) - (mode == "REVERSE")
    sources = (_LANES & (32 | kept) ^ flipped)[None]
    return _permutation(instruction, 1, lambda waves: sources)


def _backward_permute(instruction: Instruction, generation: int) -> Step:
    """RDNA3 reaches only within each half of a wave of 64."""
    instruction.allow("offset")
    address, offset = access.word_reader(instruction.operands[1]), instruction.number("offset")

    def sources(waves: Waves) -> Array:
        reach = 31 if generation == 11 else waves.lanes - 1
        return address(waves) + offset >> 2 & reach | _LANES[: waves.lanes] & ~reach

    return _permutation(instruction, 2, sources)


def _across_rows(instruction: Instruction) -> Step:
    if instruction.bits("op_sel")[:2] != [0, 1]:
        raise SimulatorError("this is simulated only with bound_ctrl, and not from inactive lanes")
    low, high = (access.reader(operand, "u32") for operand in instruction.operands[2:])

    def sources(waves: Waves) -> Array:
        lanes = _LANES[: waves.lanes]
        selectors = np.where(lanes & 8, high(waves), low(waves)) >> 4 * (lanes & 7) & 15
        return lanes & 48 ^ 16 | selectors

    return _permutation(instruction, 1, sources)


def _swap_halves(instruction: Instruction) -> Step:
    """It reads lanes whether they are active or not."""
    result, source = (operand.number for operand in instruction.operands)
    return lambda waves: waves.set_vector(result, np.roll(waves.full(waves.v[source]), 32, 1))


def _read_lane(instruction: Instruction) -> Step:
    result, source, *lane = instruction.operands
    read, write = access.word_reader(source), access.word_writer(result)
    number = access.reader(lane[0], "u32") if lane else lambda waves: waves.mask(EXEC).argmax(1)

    def step(waves: Waves) -> None:
        chosen = number(waves).reshape(-1, 1) % waves.lanes
        write(waves, np.take_along_axis(waves.full(read(waves)), chosen, 1))

    return step


def _write_lane(instruction: Instruction) -> Step:
    """It ignores EXEC."""
    result = instruction.operands[0].number
    value, lane = (access.reader(operand, "u32") for operand in instruction.operands[1:])

    def step(waves: Waves) -> None:
        chosen = _LANES[: waves.lanes] == lane(waves) % waves.lanes
        chosen = chosen if waves.running is None else chosen & waves.running
        waves.v[result] = np.where(chosen, value(waves), waves.v[result])

    return step


def _count_lower_lanes(instruction: Instruction) -> Step:
    first = 32 if "_hi_" in instruction.name else 0
    below = ((1 << (_LANES - first).clip(0, 32)) - 1).astype(np.uint32)
    bits, total = (access.reader(operand, "u32") for operand in instruction.operands[1:])
    write = access.word_writer(instruction.operands[0])
    return lambda waves: write(
        waves, np.bitwise_count(bits(waves) & below[: waves.lanes]) + total(waves)
    )


def build_cross_lane(instruction: Instruction, generation: int) -> Step | None:
    match instruction.name:
        case "ds_swizzle_b32":
            return _swizzle(instruction)
        case "ds_bpermute_b32":
            return _backward_permute(instruction, generation)
        case "v_permlanex16_b32":
            return _across_rows(instruction)
        case "v_permlane64_b32":
            return _swap_halves(instruction)
        case "v_readlane_b32" | "v_readfirstlane_b32":
            return _read_lane(instruction)
        case "v_writelane_b32":
            return _write_lane(instruction)
        case "v_mbcnt_lo_u32_b32" | "v_mbcnt_hi_u32_b32":
            return _count_lower_lanes(instruction)
    return None
