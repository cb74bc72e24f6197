"""The PM4 packets of a compute queue, as in AMD's packet tables, `nvd.h` and `soc15d.h`."""

from __future__ import annotations

from enum import IntEnum

from tinygrad_amd.driver.abi.layouts import Fields, Packet

HEADER = Fields("PACKET3", SHADER_TYPE=(1, 1), OPCODE=(8, 8), COUNT=(16, 14), TYPE=(30, 2))
SET_SH_REG, SET_SH_REG_START, SET_SH_REG_END = 0x76, 0x2C00, 0x3000
SET_UCONFIG_REG, SET_UCONFIG_REG_START = 0x79, 0xC000
_DISPATCH_DIRECT = 0x15


def header(opcode: int, words: int) -> int:
    for_compute = opcode in (SET_SH_REG, _DISPATCH_DIRECT)
    return HEADER.pack(TYPE=3, OPCODE=opcode, COUNT=words - 2, SHADER_TYPE=for_compute)


def _packet(name: str, opcode: int, words: int, **fields: tuple[int, int, int]) -> Packet:
    return Packet(name, header(opcode, words), words, **fields)


class Event(IntEnum):
    CS_PARTIAL_FLUSH = 0x07
    CACHE_FLUSH_AND_INV_TS_EVENT = 0x14
    BOTTOM_OF_PIPE_TS = 0x28
    THREAD_TRACE_FINISH = 0x37


class Choice(IntEnum):
    """Values of fields. Each is named as in the tables, and several may share a number."""

    CS_PARTIAL_FLUSH = 4
    END_OF_PIPE = 5
    BYPASS = 3
    SEND_32_BIT_LOW = 1
    SEND_GPU_CLOCK_COUNTER = 3
    EQUAL_TO_THE_REFERENCE_VALUE = 3
    NOT_EQUAL_REFERENCE_VALUE = 4
    GREATER_THAN_OR_EQUAL_REFERENCE_VALUE = 5
    MEMORY_SPACE = 1
    MEMORY = 5
    TC_L2 = 2
    PERFCOUNTERS = 4
    GPU_CLOCK_COUNT = 9


DISPATCH_DIRECT = _packet(
    "DISPATCH_DIRECT",
    _DISPATCH_DIRECT,
    5,
    DIM_X=(1, 0, 32),
    DIM_Y=(2, 0, 32),
    DIM_Z=(3, 0, 32),
    DISPATCH_INITIATOR=(4, 0, 32),
)
PRED_EXEC = _packet("PRED_EXEC", 0x23, 2, EXEC_COUNT=(1, 0, 14), VIRTUAL_XCC_ID_SELECT=(1, 24, 8))
WRITE_DATA = _packet(
    "WRITE_DATA",
    0x37,
    5,
    DST_SEL=(1, 8, 4),
    WR_CONFIRM=(1, 20, 1),
    DST_MEM_ADDR=(2, 0, 64),
    DATA=(4, 0, 32),
)
WAIT_REG_MEM = _packet(
    "WAIT_REG_MEM",
    0x3C,
    7,
    FUNCTION=(1, 0, 3),
    MEM_SPACE=(1, 4, 2),
    MEM_POLL_ADDR=(2, 0, 64),
    REFERENCE=(4, 0, 32),
    MASK=(5, 0, 32),
    POLL_INTERVAL=(6, 0, 16),
    OPTIMIZE_ACE_OFFLOAD_MODE=(6, 31, 1),
)
INDIRECT_BUFFER = _packet(
    "INDIRECT_BUFFER", 0x3F, 4, IB_BASE=(1, 0, 64), IB_SIZE=(3, 0, 20), VALID=(3, 23, 1)
)
COPY_DATA = _packet(
    "COPY_DATA",
    0x40,
    6,
    SRC_SEL=(1, 0, 4),
    DST_SEL=(1, 8, 4),
    COUNT_SEL=(1, 16, 1),
    WR_CONFIRM=(1, 20, 1),
    SRC_REG_OFFSET=(2, 0, 18),
    DST_ADDR=(4, 0, 64),
)
EVENT_WRITE = _packet("EVENT_WRITE", 0x46, 2, EVENT_TYPE=(1, 0, 6), EVENT_INDEX=(1, 8, 4))
RELEASE_MEM = _packet(
    "RELEASE_MEM",
    0x49,
    8,
    EVENT_TYPE=(1, 0, 6),
    EVENT_INDEX=(1, 8, 4),
    GCR_GLM_WB=(1, 12, 1),
    GCR_GLM_INV=(1, 13, 1),
    GCR_GL2_WB=(1, 21, 1),
    GCR_SEQ=(1, 22, 1),
    CACHE_POLICY=(1, 25, 2),
    DATA_SEL=(2, 29, 3),
    ADDRESS=(3, 0, 64),
    DATA=(5, 0, 64),
)
"""As RDNA has it. CDNA runs AQL, and does not need it."""
ACQUIRE_MEM = _packet(
    "ACQUIRE_MEM",
    0x58,
    8,
    COHER_SIZE=(2, 0, 40),
    POLL_INTERVAL=(6, 0, 16),
    GLI_INV=(7, 0, 2),
    GLM_WB=(7, 4, 1),
    GLM_INV=(7, 5, 1),
    GLK_INV=(7, 7, 1),
    GLV_INV=(7, 8, 1),
    GL1_INV=(7, 9, 1),
    GL2_INV=(7, 14, 1),
    GL2_WB=(7, 15, 1),
)
ACQUIRE_MEM_CDNA = _packet(
    "ACQUIRE_MEM",
    0x58,
    7,
    TC_WB_ACTION_ENA=(1, 18, 1),
    TCL1_ACTION_ENA=(1, 22, 1),
    TC_ACTION_ENA=(1, 23, 1),
    SH_KCACHE_ACTION_ENA=(1, 27, 1),
    SH_ICACHE_ACTION_ENA=(1, 29, 1),
    COHER_SIZE=(2, 0, 40),
    POLL_INTERVAL=(6, 0, 16),
)
EVERYTHING = (1 << 40) - 1
"""The COHER_SIZE that stands for all of memory."""
