"""A kernel's code as basic blocks, each decoded when it is first reached."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tinygrad_amd.compiler.chips import Chip
from tinygrad_amd.simulator.isa import counters
from tinygrad_amd.simulator.isa.accesses import build_access
from tinygrad_amd.simulator.isa.arithmetic import build_arithmetic
from tinygrad_amd.simulator.isa.counters import Pending
from tinygrad_amd.simulator.isa.decoder import (
    ACCUMULATORS,
    EXEC,
    SCC,
    VCC,
    Instruction,
    disassemble,
    parse,
)
from tinygrad_amd.simulator.isa.errors import SimulatorError
from tinygrad_amd.simulator.isa.lanes import build_cross_lane
from tinygrad_amd.simulator.isa.matrices import build_matrix
from tinygrad_amd.simulator.isa.memory import Array
from tinygrad_amd.simulator.isa.packed import build_dot, build_mixed, build_packed
from tinygrad_amd.simulator.isa.waves import Step, Waves

# These concern only timing and caches, of which the simulator has neither.
_WITHOUT_EFFECT = (
    *("s_nop", "v_nop", "s_wait", "s_delay_alu", "s_clause", "s_setprio", "s_barrier_signal -1"),
    *("s_set_inst_prefetch_distance", "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)"),
    *("buffer_gl0_inv", "buffer_gl1_inv", "buffer_inv", "buffer_wbl2", "global_inv", "global_wb"),
)
_BARRIERS = ("s_barrier", "s_barrier_wait")
_BRANCHES = ("s_branch", "s_cbranch_")
_CONDITIONS: dict[str, Callable[[Waves], Array]] = {
    "s_branch": lambda waves: np.ones((1, 1), bool),
    "s_cbranch_scc0": lambda waves: ~waves.s[SCC],
    "s_cbranch_scc1": lambda waves: waves.s[SCC],
    "s_cbranch_vccz": lambda waves: _lane_bits(waves, VCC) == 0,
    "s_cbranch_vccnz": lambda waves: _lane_bits(waves, VCC) != 0,
    "s_cbranch_execz": lambda waves: _lane_bits(waves, EXEC) == 0,
    "s_cbranch_execnz": lambda waves: _lane_bits(waves, EXEC) != 0,
}


def _lane_bits(waves: Waves, number: int) -> Array:
    return waves.s[number] if waves.lanes == 32 else waves.s[number] | waves.s[number + 1]


@functools.lru_cache(1 << 16)
def _step(instruction: Instruction, chip: Chip, wave: int) -> Step:
    name, generation = instruction.name, chip.generation
    if name.startswith("v_pk_"):
        return build_packed(instruction)
    if name.startswith("v_dot"):
        return build_dot(instruction)
    if name.startswith("v_fma_mix"):
        return build_mixed(instruction)
    return (
        build_access(instruction, generation)
        or build_cross_lane(instruction, generation)
        or build_matrix(instruction, chip.name, generation, wave)
        or build_arithmetic(instruction, generation)
    )


def _get_counter(instruction: Instruction, following: int) -> Step:
    def step(waves: Waves) -> None:
        for word, half in enumerate(divmod(waves.entry + following, 1 << 32)[::-1]):
            waves.set_scalar(instruction.operands[0].number + word, np.array([[half]], np.uint32))

    return step


@dataclass
class BasicBlock:
    instructions: list[tuple[int, Instruction]] = field(default_factory=list)
    """Each with its offset."""
    steps: list[tuple[int, Step]] = field(default_factory=list)
    following: int | None = None
    """Where waves go on if they do not branch. None ends them."""
    condition: Callable[[Waves], Array] | None = None
    target: int = 0
    jump_register: int | None = None
    is_barrier: bool = False
    transitions: dict[Pending, Pending] = field(default_factory=dict)


class Code:
    def __init__(self, code: bytes, chip: Chip, wave: int, registers: tuple[int, int]) -> None:
        """`registers` tells how many vector and accumulator registers the launch allocates."""
        self._chip, self._wave, self._registers = chip, wave, registers
        self._lines = disassemble(code, chip, wave)
        self._blocks: dict[int, BasicBlock] = {}
        self._targets = {
            self._target(offset)
            for offset, (text, _) in self._lines.items()
            if text.startswith(_BRANCHES)
        }

    def _target(self, offset: int) -> int:
        words = int(self._lines[offset][0].split()[1], 0)
        return offset + 4 + 4 * ((words & 0xFFFF ^ 0x8000) - 0x8000)

    def locate(self, error: SimulatorError, offset: int) -> None:
        """Add the instruction at `offset` to the message."""
        text = f": `{self._lines[offset][0]}`" if offset in self._lines else ""
        error.args = (f"{error}, at byte {offset} of the code{text}",)

    def _check_registers(self, instruction: Instruction) -> None:
        for operand in instruction.operands:
            file, first = divmod(operand.number, ACCUMULATORS)
            if operand.file == "v" and first + operand.registers > self._registers[file]:
                raise SimulatorError(f"the launch allocates only {self._registers[file]} registers")
        if instruction.partner is not None:
            self._check_registers(instruction.partner)

    def _extend(self, block: BasicBlock, offset: int) -> bool:
        """Add one instruction. Returns whether the block goes on."""
        if offset not in self._lines:
            raise SimulatorError("a wave has left its kernel's instructions")
        text, size = self._lines[offset]
        instruction = parse(text)
        name, block.following = instruction.name, offset + size
        block.instructions.append((offset, instruction))
        if name in _CONDITIONS:
            block.condition, block.target = _CONDITIONS[name], self._target(offset)
        elif name == "s_setpc_b64":
            block.jump_register = instruction.operands[0].number
        elif name in _BARRIERS:
            block.is_barrier = True
        elif name == "s_endpgm":
            block.following = None
        else:
            if name == "s_getpc_b64":
                block.steps.append((offset, _get_counter(instruction, offset + size)))
            elif not text.startswith(_WITHOUT_EFFECT):
                self._check_registers(instruction)
                block.steps.append((offset, _step(instruction, self._chip, self._wave)))
            return offset + size not in self._targets
        return False

    def block_at(self, start: int) -> BasicBlock:
        if start not in self._blocks:
            block, offset = BasicBlock(), start
            try:
                while self._extend(block, offset):
                    offset += self._lines[offset][1]
            except SimulatorError as error:
                self.locate(error, offset)
                raise
            self._blocks[start] = block
        return self._blocks[start]

    def follow_counters(self, block: BasicBlock, before: Pending) -> Pending:
        """What is pending after `block`. A loop soon repeats its states, so they are kept."""
        if (pending := block.transitions.get(before)) is None:
            pending = before
            for offset, instruction in block.instructions:
                effect = counters.effect_of(instruction, self._chip.generation, self._wave)
                try:
                    pending = counters.advance(pending, effect)
                except SimulatorError as error:
                    self.locate(error, offset)
                    raise
            block.transitions[before] = pending
        return pending
