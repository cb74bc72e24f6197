"""The PM4 that starts and stops a trace, and marks kernels in it.

The settings are those of Mesa's `ac_sqtt.c` for RDNA, and of AMD's aqlprofile for CDNA.
"""

from __future__ import annotations

from tinygrad_amd.driver import commands
from tinygrad_amd.driver.abi import pm4
from tinygrad_amd.driver.abi.layouts import Fields
from tinygrad_amd.driver.abi.pm4 import Choice, Event
from tinygrad_amd.driver.abi.registers import REGISTERS

COMMAND_BUFFER = Fields("rgp_sqtt_marker_cb_start", identifier=(0, 4), cb_id=(7, 20), queue=(27, 5))
BIND = Fields("rgp_sqtt_marker_pipeline_bind", identifier=(0, 4), bind_point=(7, 1), cb_id=(8, 20))
EVENT = Fields(
    "rgp_sqtt_marker_event",
    identifier=(0, 4),
    api_type=(7, 24),
    has_thread_dims=(31, 1),
    cb_id=(32, 20),
    cmd_id=(64, 32),
)
IDENTIFIER_EVENT, IDENTIFIER_CB_START, IDENTIFIER_CB_END, IDENTIFIER_BIND_PIPELINE = 0, 1, 2, 12
EVENT_DISPATCH = 6
WAVES_OF_COMPUTE, ALL_REGISTER_KINDS = 0x40, 0x3F
_PREFIX = "SQ_THREAD_TRACE_"


class TracePackets:
    def __init__(self, generation: int, dies: int, engines: int) -> None:
        self._generation, self._dies, self._per_die = generation, dies, engines // dies
        self._registers = REGISTERS[generation]

    def _set(self, name: str, value: int = 0, **fields: int) -> bytes:
        register = self._registers.get(name) or self._registers[_PREFIX + name]
        return commands.set_registers(register, value | register.pack(**fields))

    def _on_engine(self, engine: int, packets: bytes) -> bytes:
        die, index = divmod(engine, self._per_die)
        everyone = [x for x in self._registers["GRBM_GFX_INDEX"].fields if "BROADCAST" in x]
        select = self._set("GRBM_GFX_INDEX", SE_INDEX=index, INSTANCE_BROADCAST_WRITES=1)
        restore = self._set("GRBM_GFX_INDEX", **dict.fromkeys(everyone, 1))
        return commands.on_die(die, self._dies, select + packets + restore)

    def _control(self, on: bool) -> bytes:
        if self._generation == 9:
            return self._set("MODE", MODE=on, MASK_CS=1, AUTOFLUSH_EN=1)
        own = {"RT_FREQ": 2} if self._generation == 11 else {"LOWATER_OFFSET": 4}
        stalls = {"HIWATER": 5, "REG_AT_HWM": 2, "SPI_STALL_EN": 1, "SQ_STALL_EN": 1}
        return self._set("CTRL", MODE=on, UTIL_TIMER=1, DRAW_EVENT_EN=1, **stalls, **own)

    def _events(self, on: bool) -> bytes:
        if self._generation == 9:
            return b""
        name, fields = "SPI_SQG_EVENT_CTL", {}
        if self._generation == 11:  # these share a register, and keep their usual values
            name = "SPI_CONFIG_CNTL"
            fields = {
                "GPR_WRITE_PRIORITY": 0x2C688,
                "EXP_PRIORITY_ORDER": 3,
                "PS_PKR_PRIORITY_CNTL": 3,
            }
        events = self._set(name, ENABLE_SQG_TOP_EVENTS=on, ENABLE_SQG_BOP_EVENTS=on, **fields)
        return events + self._set("COMPUTE_THREAD_TRACE_ENABLE", on)

    def _buffer(self, address: int, nbytes: int) -> list[bytes]:
        (low, high), pages = commands.words_of(address >> 12), nbytes >> 12
        if self._generation == 9:
            return [
                self._set("MASK", SIMD_EN=15, REG_STALL_EN=1, SPI_STALL_EN=1, SQ_STALL_EN=1),
                self._set("TOKEN_MASK", TOKEN_MASK=0xBFFF, REG_MASK=0xFF),
                self._set("TOKEN_MASK2", 0xFFFFFFFF),
                self._set("HIWATER", HIWATER=4),
                self._set("STATUS"),
                self._set("BASE2", ADDR_HI=high),
                self._set("BASE", low),
                self._set("SIZE", SIZE=pages),
                self._set("CTRL", RESET_BUFFER=1),
            ]
        tokens = {"REG_INCLUDE": ALL_REGISTER_KINDS, "BOP_EVENTS_TOKEN_INCLUDE": 1}
        if self._generation == 11:
            place = [self._set("BUF0_SIZE", SIZE=pages, BASE_HI=high), self._set("BUF0_BASE", low)]
        else:
            tokens |= {"EXCLUDE_BARRIER_WAIT": 1, "REG_EXCLUDE": 2}
            place = [self._set("BUF0_SIZE", SIZE=pages), self._set("BUF0_BASE_LO", low)]
            place += [self._set("BUF0_BASE_HI", BASE_HI=high), self._set("WPTR")]
        mask = self._set("MASK", WTYPE_INCLUDE=WAVES_OF_COMPUTE)
        return [*place, mask, self._set("TOKEN_MASK", **tokens)]

    def start(self, buffers: list[int], nbytes: int) -> bytes:
        """`buffers` has an address for each shader engine."""
        engines = (
            self._on_engine(engine, b"".join(self._buffer(address, nbytes)) + self._control(True))
            for engine, address in enumerate(buffers)
        )
        return b"".join([commands.FINISH_KERNELS, *engines, self._events(True)])

    def _await(self, field: str, comparison: int) -> bytes:
        status = self._registers[_PREFIX + "STATUS"]
        return pm4.WAIT_REG_MEM(
            FUNCTION=comparison,
            MEM_POLL_ADDR=status.address,
            MASK=status.mask(field),
            POLL_INTERVAL=4,
        )

    def stop(self, results: list[int]) -> bytes:
        """Each shader engine's write pointer and status go to its address in `results`."""
        packets, finished = [commands.FINISH_KERNELS], b""
        if self._generation > 9:
            packets.append(self._set("COMPUTE_THREAD_TRACE_ENABLE", 0))
            packets.append(pm4.EVENT_WRITE(EVENT_TYPE=Event.THREAD_TRACE_FINISH))
            finished = self._await("FINISH_DONE", Choice.NOT_EQUAL_REFERENCE_VALUE)
        idle = self._await("BUSY", Choice.EQUAL_TO_THE_REFERENCE_VALUE)
        for engine, address in enumerate(results):
            copies = b"".join(
                pm4.COPY_DATA(
                    SRC_SEL=Choice.PERFCOUNTERS,
                    DST_SEL=Choice.TC_L2,
                    WR_CONFIRM=1,
                    SRC_REG_OFFSET=self._registers[_PREFIX + name].address,
                    DST_ADDR=address + 4 * position,
                )
                for position, name in enumerate(["WPTR", "STATUS"])
            )
            packets.append(self._on_engine(engine, finished + self._control(False) + idle + copies))
        return b"".join(
            [*packets, self._events(False), commands.invalidate(self._generation, True)]
        )

    def written(self, buffer: int, nbytes: int, pointer: int, status: int) -> tuple[int, bool]:
        """The length of a trace, and whether it filled its buffer."""
        if self._generation == 11:  # its pointer starts at the buffer's address
            pointer -= buffer >> 5
        length = min(32 * (pointer & self._registers[_PREFIX + "WPTR"].known), nbytes)
        is_full = self._registers[_PREFIX + "STATUS"].unpack(status).get("FULL")
        return length, bool(is_full) or length >= nbytes - 32

    def _marker(self, bits: int, words: int) -> bytes:
        values = [bits >> 32 * position & 0xFFFFFFFF for position in range(words)]
        register = self._registers[_PREFIX + "USERDATA_2"]
        pairs = (values[start : start + 2] for start in range(0, words, 2))
        return b"".join(commands.set_registers(register, *pair) for pair in pairs)

    def begin_commands(self) -> bytes:
        return self._marker(COMMAND_BUFFER.pack(identifier=IDENTIFIER_CB_START, queue=1), 4)

    def end_commands(self) -> bytes:
        return self._marker(COMMAND_BUFFER.pack(identifier=IDENTIFIER_CB_END), 3)

    def kernel(self, code_hash: int, number: int, grid: tuple[int, ...]) -> bytes:
        bind = BIND.pack(identifier=IDENTIFIER_BIND_PIPELINE, bind_point=1) | code_hash << 32
        event = EVENT.pack(
            identifier=IDENTIFIER_EVENT, api_type=EVENT_DISPATCH, has_thread_dims=1, cmd_id=number
        )
        event |= sum(size << 32 * (3 + axis) for axis, size in enumerate(grid))
        return self._marker(bind, 3) + self._marker(event, 6)
