"""A loaded shader, and the packets that launch it. They follow Mesa's `fd6_compute.cc`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tinycore.backend import Allocation, ArgumentLayout, HCQProgram, Program
from tinygrad_qcom.compiler.chips import TUNING_REGISTERS, Chip
from tinygrad_qcom.compiler.shader import CODE_UNIT, Shader, numbered
from tinygrad_qcom.driver import textures
from tinygrad_qcom.driver.abi.pm4 import Opcode, event, packet, state_loader, words, write
from tinygrad_qcom.driver.abi.registers import NO_REGISTER, REGISTERS, pack

if TYPE_CHECKING:
    from tinygrad_qcom.driver.device import AdrenoDevice

_ZEROED = (
    "SP_NC_MODE_CNTL_2",
    "SP_UNKNOWN_A9A8",
    "SP_UNKNOWN_B182",
    "SP_UNKNOWN_B183",
    "HLSQ_UNKNOWN_BE01",
    "HLSQ_SHARED_CONSTS",
    "SP_PS_CNTL_0",  # another program's early preamble would run before ours
    "SP_CS_PROGRAM_COUNTER_OFFSET",
    *(f"SP_CS_NDRANGE_{i}" for i in (2, 4, 6)),
)


def common_state(chip: Chip, border: int) -> bytes:
    """What all launches share. Another process may change it between two submissions."""
    parts = [
        *map(write, TUNING_REGISTERS, chip.tuning),
        *map(write, _ZEROED),
        write("TPL1_UNKNOWN_B605", 0x44),
        write("HLSQ_UNKNOWN_BE00", 0x80),
        write("SP_PERFCTR_SHADER_MASK", CS=1),
        write("SP_MODE_CNTL", CONSTANT_DEMOTION_ENABLE=1, ISAMMODE="ISAMMODE_GL"),
        write(
            "TPL1_MODE_CNTL",
            ISAMMODE="ISAMMODE_GL",
            NEARESTMIPSNAP="CLAMP_ROUND_TRUNCATE",
            DESTDATATYPEOVERRIDE=1,
        ),
        write("TPL1_CS_BORDER_COLOR_BASE", border),
        *(write(f"SP_CS_KERNEL_GROUP_{axis}", 1) for axis in "XYZ"),
        packet(Opcode.SET_MARKER, pack("CP_SET_MARKER_0", MODE="RM6_COMPUTE")),
    ]
    return b"".join(parts)


def _shader_state(shader: Shader, chip: Chip, code: int) -> list[bytes]:
    units, double = len(shader.code) // CODE_UNIT, shader.wave == 128
    ids = {
        "WGIDCONSTID": shader.group_id,
        "WGSIZECONSTID": NO_REGISTER,
        "WGOFFSETCONSTID": NO_REGISTER,
        "LOCALIDREGID": shader.local_id,
    }
    waves = {"LINEARLOCALIDREGID": NO_REGISTER, "THREADSIZE": double}
    local_buffer = {
        "SHARED_SIZE": max((shader.shared_bytes - 1) // 1024, 1),
        "CONSTANTRAMMODE": (shader.constants > 128) + (shader.constants > 192),
    }
    parts = [
        write("SP_UPDATE_CNTL", 0, **dict.fromkeys(REGISTERS["SP_UPDATE_CNTL"].fields, 1)),
        write("SP_CS_CONST_CONFIG", CONSTLEN=shader.constants, ENABLED=1),
        write(
            "SP_CS_CNTL_0",
            HALFREGFOOTPRINT=shader.half_registers,
            FULLREGFOOTPRINT=shader.full_registers,
            BRANCHSTACK=shader.branch_stack,
            THREADSIZE=double,
            MERGEDREGS=1,
        ),
        write("SP_CS_CNTL_1", **local_buffer),
        write("SP_CS_CONST_CONFIG_0", **ids),
        write("SP_CS_WGE_CNTL", **waves),
        write("SP_CS_INSTR_SIZE", units),
        write("SP_CS_BASE", code),
        state_loader("SB6_CS_SHADER", "ST6_SHADER", min(units, chip.cached_code)),
        code.to_bytes(8, "little"),
    ]
    if chip.second_pipe:
        parts.append(write("HLSQ_CS_CTRL_REG1", **local_buffer))
        parts += [write("SP_CS_WIE_CNTL_0", **ids), write("SP_CS_WIE_CNTL_1", **waves)]
    if units > chip.cached_code:  # on a miss, the hardware may check the fragment shader's length
        parts += [write("SP_PS_INSTR_SIZE", units), event("LABEL")]
    return parts


def _private_state(shader: Shader, device: AdrenoDevice) -> list[bytes]:
    chip = device.context.chip
    each_core = shader.private_bytes * chip.fibers
    address = device.private_memory(each_core * chip.cores).address if each_core else 0
    return [
        write("SP_CS_PVT_MEM_PARAM", MEMSIZEPERITEM=shader.private_bytes),
        write("SP_CS_PVT_MEM_BASE", address),
        write(
            "SP_CS_PVT_MEM_SIZE", TOTALPVTMEMSIZE=each_core, PERWAVEMEMLAYOUT=shader.private_by_wave
        ),
        write("SP_CS_PVT_MEM_STACK_OFFSET", OFFSET=each_core),
    ]


class AdrenoProgram(HCQProgram):
    """A launch's block holds the arguments, as constant registers, and then image descriptors."""

    def __init__(self, program: Program, device: AdrenoDevice) -> None:
        shader = Shader.from_bytes(program.binary)
        self._lay_out_block(program, shader)
        immediates = words(*shader.immediates)
        immediates += bytes(-len(immediates) % 16)
        samplers = textures.SAMPLER * len(shader.textures)
        memory = device.allocate_for(self, len(shader.code + samplers + immediates))
        memory.view[:] = shader.code + samplers + immediates
        samplers_at = memory.address + len(shader.code)

        items, grid = math.prod(program.workgroup), (*program.grid, 1, 1, 1)[:3]
        state = _shader_state(shader, device.context.chip, memory.address)
        state += _private_state(shader, device)
        state.append(write("SP_CS_NDRANGE_0", KERNELDIM=3, LOCALSIZEX=items - 1))
        sizes = grid[0] * items, grid[1], grid[2]
        state += [write(f"SP_CS_NDRANGE_{i}", size) for i, size in zip((1, 3, 5), sizes)]
        first = shader.first_immediate
        if (count := min(len(immediates) // 16, shader.constants - first)) > 0:
            state.append(state_loader("SB6_CS_SHADER", "ST6_CONSTANTS", count, first))
            state.append((samplers_at + len(samplers)).to_bytes(8, "little"))
        if samplers:
            state.append(state_loader("SB6_CS_TEX", "ST6_SHADER", len(shader.textures)))
            state += [samplers_at.to_bytes(8, "little"), write("SP_CS_SAMPLER_BASE", samplers_at)]
        read, written = len(shader.textures), sum(image.written for image in program.images)
        state.append(write("SP_CS_CONFIG", ENABLED=1, NTEX=read, NSAMP=read, NUAV=written))
        state += [write("SP_CS_TSIZE", read), write("SP_CS_USIZE", written)]
        self._state = b"".join(state)
        self._run = packet(Opcode.EXEC_CS, 0, *grid) if all(grid) else b""

    def _lay_out_block(self, program: Program, shader: Shader) -> None:
        offsets, self._arguments_end, _ = ArgumentLayout.natural(program)[:3]
        registers = (self._arguments_end + 4 + 63) // 64 * 4
        rest = bytearray(16 * registers)
        self._pointers: list[tuple[bytes, int]] = []
        """Packets that end in an address within the block, and its offset."""
        if count := min(registers, shader.constants):
            self._pointers.append((state_loader("SB6_CS_SHADER", "ST6_CONSTANTS", count), 0))
        images, repeats = numbered(program.images), []
        for table, block, kind, base in (
            (
                [images[i] for i in shader.textures],
                "SB6_CS_TEX",
                "ST6_CONSTANTS",
                "SP_CS_TEXMEMOBJ_BASE",
            ),
            ([x for x in images if x.written], "SB6_CS_SHADER", "ST6_UAV", "SP_CS_UAV_BASE"),
        ):
            if table:
                loader = state_loader(block, kind, len(table))
                self._pointers += [(loader, len(rest)), (write(base)[:-8], len(rest))]
            for image in table:
                place = len(rest) + textures.ADDRESS_OFFSET
                repeats.append((image.slot, place, textures.ADDRESS_TAG))
                rest += textures.descriptor(image)
        self.image_buffers = sorted({buffer for buffer, _, _ in repeats})
        self._rest = rest[self._arguments_end :]
        super().__init__(program, ArgumentLayout(offsets, len(rest), 64, tuple(repeats)))

    def launch_packets(self, block: Allocation, values: Sequence[int | float]) -> bytes:
        """Also completes `block`."""
        rest = self._rest.copy()
        for buffer, offset, tag in self.layout.repeats:
            offset -= self._arguments_end
            rest[offset : offset + 8] = (int(values[buffer]) + tag).to_bytes(8, "little")
        block.view[self._arguments_end :] = rest
        pointers = (x + (block.address + at).to_bytes(8, "little") for x, at in self._pointers)
        return b"".join([self._state, *pointers, self._run])
