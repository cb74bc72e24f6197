"""The registers of thread traces. Real tokens are not simulated: a trace here is a record of 32
bytes for each word of a marker, (1, word), and for each launch, (2, address), as 64-bit numbers.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from dataclasses import dataclass

from tinygrad_amd.driver.abi.registers import REGISTERS
from tinygrad_amd.simulator.isa import AddressSpace, SimulatorError

RECORD = struct.Struct("<QQ16x")
MARKER, LAUNCH = 1, 2
_PREFIX = "SQ_THREAD_TRACE_"


@dataclass
class _Trace:
    base: int
    nbytes: int
    used: int = 0
    is_on: bool = True
    is_finished: bool = False


class ThreadTraces:
    def __init__(self, generation: int, dies: int, engines: int, memory: AddressSpace) -> None:
        self._generation, self._memory, self._per_die = generation, memory, engines // dies
        self._registers = REGISTERS[generation]
        self._names = {x.address: name for name, x in self._registers.items()}
        self._selected: dict[int, int | None] = defaultdict(lambda: None)
        self._values: dict[int, dict[str, int]] = defaultdict(dict)
        self._traces: dict[int, _Trace] = {}
        self.sees_kernels = generation == 9

    def _engines(self, die: int) -> list[int]:
        chosen = self._selected[die]
        return [die * self._per_die + x for x in range(self._per_die) if chosen in (None, x)]

    def _append(self, engine: int, kind: int, value: int) -> None:
        if (trace := self._traces.get(engine)) and trace.is_on:
            if trace.used < trace.nbytes - RECORD.size:
                self._memory.write(trace.base + trace.used, RECORD.pack(kind, value))
                trace.used += RECORD.size

    def _buffer(self, engine: int) -> _Trace:
        values = self._values[engine]
        try:
            values["MASK"], values["TOKEN_MASK"]
            if self._generation == 9:
                high, low, pages = values["BASE2"], values["BASE"], values["SIZE"]
            elif self._generation == 11:
                size = self._registers[_PREFIX + "BUF0_SIZE"].unpack(values["BUF0_SIZE"])
                high, low, pages = size["BASE_HI"], values["BUF0_BASE"], size["SIZE"]
            else:
                high, low, pages = (values[f"BUF0_{x}"] for x in ("BASE_HI", "BASE_LO", "SIZE"))
        except KeyError as error:
            raise SimulatorError(f"a trace began before {_PREFIX}{error.args[0]} was set") from None
        trace = _Trace((high << 32 | low) << 12, pages << 12)
        self._memory.view(trace.base, trace.nbytes, write=True)
        return trace

    def write(self, die: int, address: int, value: int) -> None:
        if (name := self._names.get(address)) is None:
            raise SimulatorError(f"the register {address:#x} is unknown")
        fields = self._registers[name].unpack(value)
        if name == "GRBM_GFX_INDEX":
            if fields["SE_INDEX"] >= self._per_die:
                raise SimulatorError(f"there is no shader engine {fields['SE_INDEX']}")
            self._selected[die] = None if fields["SE_BROADCAST_WRITES"] else fields["SE_INDEX"]
            return
        for engine in self._engines(die):
            self._values[engine][name.removeprefix(_PREFIX)] = value
            if "USERDATA" in name:
                self._append(engine, MARKER, value)
            elif fields.get("MODE"):
                self._traces[engine] = self._buffer(engine)
            elif "MODE" in fields and (trace := self._traces.get(engine)):
                if self._generation > 9 and not trace.is_finished:
                    raise SimulatorError("a trace was switched off before THREAD_TRACE_FINISH")
                trace.is_on = False

    def read(self, die: int, address: int) -> int:
        name = self._names.get(address, "")
        if name not in (_PREFIX + "STATUS", _PREFIX + "WPTR") or self._selected[die] is None:
            raise SimulatorError(f"the register {address:#x} cannot be read, or not of all engines")
        trace, register = self._traces[self._engines(die)[0]], self._registers[name]
        if name.endswith("WPTR"):
            # That of gfx11 starts at the buffer's address.
            return (trace.used + trace.base * (self._generation == 11)) >> 5 & register.known
        if self._generation == 9:
            return register.pack(BUSY=trace.is_on, FULL=trace.used >= trace.nbytes - RECORD.size)
        return register.pack(BUSY=trace.is_on, FINISH_DONE=trace.is_finished)

    def finish(self) -> None:
        for trace in self._traces.values():
            trace.is_finished = True

    def launched(self, entry: int) -> None:
        if any(chosen is not None for chosen in self._selected.values()):
            raise SimulatorError("a kernel was launched with one shader engine still selected")
        if self.sees_kernels:
            for engine in self._traces:
                self._append(engine, LAUNCH, entry)
