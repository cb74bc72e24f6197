"""The command processor. It also tracks what the GPU's caches would hide."""

from __future__ import annotations

import time

from tinygrad_qcom.compiler.chips import Chip
from tinygrad_qcom.driver.abi.pm4 import TICKS_PER_SECOND, Opcode, type4_header, type7_header
from tinygrad_qcom.driver.abi.registers import ENUMS, REGISTERS
from tinygrad_qcom.simulator.isa.executor import Executor
from tinygrad_qcom.simulator.launches import ComputeState, fields_of, require
from tinygrad_qcom.simulator.memory import AddressSpace, SimulatorError

_CLOCK = REGISTERS["CP_ALWAYS_ON_COUNTER"].offset
_WRITABLE = {x.offset + i for x in REGISTERS.values() for i in range(x.words) if x.offset != _CLOCK}
_STATES = {
    (ENUMS[block], ENUMS[kind]): what
    for block, kind, what in (
        ("SB6_CS_SHADER", "ST6_SHADER", "code"),
        ("SB6_CS_SHADER", "ST6_CONSTANTS", "constants"),
        ("SB6_CS_SHADER", "ST6_UAV", "images"),
        ("SB6_CS_TEX", "ST6_SHADER", "samplers"),
        ("SB6_CS_TEX", "ST6_CONSTANTS", "textures"),
    )
}


class CommandProcessor:
    def __init__(self, chip: Chip, space: AddressSpace) -> None:
        self._chip, self._space = chip, space
        self.executor = Executor(chip.number, space)
        self.launches = 0

    def submit(self, address: int, count: int) -> None:
        self._state = ComputeState(self._chip, self._space)
        self._stale = True  # the host may have written what the caches hold
        self._running = self._unwritten = False
        self._run(address, count, 1)

    def _run(self, address: int, count: int, level: int) -> None:
        words, position = self._space.words(address, count).tolist(), 0
        while position < count:
            header = words[position]
            writes = header >> 28 == 4
            length = header & (0x7F if writes else 0x3FFF)
            what = header >> 8 & 0x3FFFF if writes else header >> 16 & 0x7F
            expected = (type4_header if writes else type7_header)(what, length)
            require(header == expected, f"{header:#010x} is not the header of a packet")
            payload = words[position + 1 : (position := position + 1 + length)]
            require(len(payload) == length, "a packet runs past the end of its buffer")
            if writes:
                self._write(what, payload)
            else:
                self._operate(what, payload, level)

    def _write(self, first: int, values: list[int]) -> None:
        for offset, value in enumerate(values, first):
            require(offset in _WRITABLE, f"unknown register {offset:#x}")
            self._state.registers[offset] = value
            if offset == REGISTERS["SP_UPDATE_CNTL"].offset:
                self._state.forget_loaded()

    def _operate(self, opcode: int, payload: list[int], level: int) -> None:
        match opcode, *payload:
            case (Opcode.WAIT_FOR_IDLE,):
                self._running = False
            case (Opcode.WAIT_MEM_WRITES,):
                pass
            case Opcode.SET_MARKER, mode:
                mode = fields_of("CP_SET_MARKER_0", mode)["MODE"]
                self._state.computing = mode == ENUMS["RM6_COMPUTE"]
            case Opcode.EVENT_WRITE, event, *rest:
                self._event(fields_of("CP_EVENT_WRITE_0", event)["EVENT"], rest)
            case Opcode.MEM_WRITE, low, high, value:
                self._space.words(high << 32 | low, 1)[0] = value
            case Opcode.WAIT_MEM_GTE, 0, low, high, value:
                reached = self._space.words(high << 32 | low, 1)[0] >= value
                require(reached, f"a wait for {value}, which no earlier command writes")
            case Opcode.REG_TO_MEM, source, low, high:
                clock = {"REG": _CLOCK, "CNT": 2, "64B": 1}
                require(fields_of("CP_REG_TO_MEM_0", source) == clock, "only the clock is readable")
                require(not self._running, "the clock is read while a kernel may be running")
                ticks = int(time.perf_counter() * TICKS_PER_SECOND)
                self._space.words(high << 32 | low, 2).view("u8")[0] = ticks
            case Opcode.LOAD_STATE6_FRAG, what, low, high:
                self._load(fields_of("CP_LOAD_STATE6_0", what), high << 32 | low)
            case Opcode.INDIRECT_BUFFER, low, high, count:
                require(level == 1 and count < 1 << 20, "an indirect buffer too deep or too long")
                self._run(high << 32 | low, count, level + 1)
            case Opcode.EXEC_CS, 0, x, y, z:
                require(not self._running, "a launch while another may still be running")
                self.executor.run(self._state.dispatch((x, y, z)))
                self._running = self._stale = self._unwritten = True
                self.launches += 1
            case _:
                raise SimulatorError(f"unknown packet {opcode:#x} of {len(payload)} words")

    def _event(self, event: int, rest: list[int]) -> None:
        if event == ENUMS["CACHE_FLUSH_TS"] and len(rest) == 3:
            self._space.words(rest[1] << 32 | rest[0], 1)[0] = rest[2]
            self._unwritten = False
        elif event == ENUMS["CACHE_INVALIDATE"] and not rest:
            require(not self._unwritten, "the caches are invalidated before they are flushed")
            self._stale = False
        else:
            require(event == ENUMS["LABEL"] and not rest, f"unknown event {event}")

    def _load(self, fields: dict[str, int], address: int) -> None:
        what = _STATES.get((fields["STATE_BLOCK"], fields["STATE_TYPE"]), "")
        require(what and fields["STATE_SRC"] == ENUMS["SS6_INDIRECT"], f"unknown state {fields}")
        require(not self._stale, f"{what} loaded through caches that were not invalidated")
        first, count = fields["DST_OFF"], fields["NUM_UNIT"]
        if what == "constants":
            length = self._state.fields("SP_CS_CONST_CONFIG")["CONSTLEN"]
            require(first + count <= min(length, 256), "constants are loaded beyond CONSTLEN")
            require(address % 16 == 0, "constants are loaded from an address that is not aligned")
            values = self._space.words(address, 4 * count)
            self._state.constants[4 * first : 4 * (first + count)] = values
        else:
            require(first == 0, f"{what} loaded at an offset")
            self._state.loaded[what] = address, count
