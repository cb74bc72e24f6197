"""The registers, descriptors and packet fields in use, by their names in Mesa's XML files.

A field is its lowest and highest bit, and perhaps how many low bits of its value are dropped.
"""

from __future__ import annotations

from typing import NamedTuple

Fields = dict[str, tuple[int, ...]]


class Register(NamedTuple):
    offset: int
    fields: Fields = {}  # noqa: RUF012
    words: int = 1


_IDS: Fields = {
    "WGIDCONSTID": (0, 7),
    "WGSIZECONSTID": (8, 15),
    "WGOFFSETCONSTID": (16, 23),
    "LOCALIDREGID": (24, 31),
}
_WAVES: Fields = {"LINEARLOCALIDREGID": (0, 7), "THREADSIZE": (9, 9)}
_LOCAL_BUFFER: Fields = {"SHARED_SIZE": (0, 4), "CONSTANTRAMMODE": (5, 6)}
_STAGES = [
    "VS_STATE",
    "HS_STATE",
    "DS_STATE",
    "GS_STATE",
    "FS_STATE",
    "CS_STATE",
    "CS_UAV",
    "GFX_UAV",
]

REGISTERS = {
    "CP_ALWAYS_ON_COUNTER": Register(0x0980, words=2),
    "UCHE_UNKNOWN_0E12": Register(0x0E12),
    "UCHE_CLIENT_PF": Register(0x0E19),
    "SP_PS_CNTL_0": Register(0xA980),
    "SP_UNKNOWN_A9A8": Register(0xA9A8),
    "SP_CS_CNTL_0": Register(
        0xA9B0,
        {
            "HALFREGFOOTPRINT": (1, 6),
            "FULLREGFOOTPRINT": (7, 12),
            "BRANCHSTACK": (14, 19),
            "THREADSIZE": (20, 20),
            "MERGEDREGS": (31, 31),
        },
    ),
    "SP_CS_CNTL_1": Register(0xA9B1, _LOCAL_BUFFER),
    "SP_CS_PROGRAM_COUNTER_OFFSET": Register(0xA9B3),
    "SP_CS_BASE": Register(0xA9B4, words=2),
    "SP_CS_PVT_MEM_PARAM": Register(0xA9B6, {"MEMSIZEPERITEM": (0, 7, 9)}),
    "SP_CS_PVT_MEM_BASE": Register(0xA9B7, words=2),
    "SP_CS_PVT_MEM_SIZE": Register(
        0xA9B9, {"TOTALPVTMEMSIZE": (0, 17, 12), "PERWAVEMEMLAYOUT": (31, 31)}
    ),
    "SP_CS_TSIZE": Register(0xA9BA),
    "SP_CS_CONFIG": Register(
        0xA9BB, {"ENABLED": (8, 8), "NTEX": (9, 16), "NSAMP": (17, 21), "NUAV": (22, 28)}
    ),
    "SP_CS_INSTR_SIZE": Register(0xA9BC),
    "SP_CS_PVT_MEM_STACK_OFFSET": Register(0xA9BD, {"OFFSET": (0, 18, 11)}),
    "SP_CS_WIE_CNTL_0": Register(0xA9C2, _IDS),
    "SP_CS_WIE_CNTL_1": Register(0xA9C3, _WAVES),
    "SP_CS_SAMPLER_BASE": Register(0xA9E2, words=2),
    "SP_CS_TEXMEMOBJ_BASE": Register(0xA9E6, words=2),
    "SP_CS_UAV_BASE": Register(0xA9F2, words=2),
    "SP_CS_USIZE": Register(0xAA00),
    "SP_MODE_CNTL": Register(0xAB00, {"CONSTANT_DEMOTION_ENABLE": (0, 0), "ISAMMODE": (1, 2)}),
    "SP_PS_INSTR_SIZE": Register(0xAB05),
    "SP_DBG_ECO_CNTL": Register(0xAE00),
    "SP_CHICKEN_BITS": Register(0xAE03),
    "SP_NC_MODE_CNTL_2": Register(0xAE04),
    "SP_PERFCTR_SHADER_MASK": Register(0xAE0F, {"CS": (5, 5)}),
    "TPL1_CS_BORDER_COLOR_BASE": Register(0xB180, words=2),
    "SP_UNKNOWN_B182": Register(0xB182),
    "SP_UNKNOWN_B183": Register(0xB183),
    "TPL1_MODE_CNTL": Register(
        0xB309, {"ISAMMODE": (0, 1), "NEARESTMIPSNAP": (5, 5), "DESTDATATYPEOVERRIDE": (7, 7)}
    ),
    "TPL1_DBG_ECO_CNTL": Register(0xB600),
    "TPL1_UNKNOWN_B605": Register(0xB605),
    "SP_CS_CONST_CONFIG": Register(0xB987, {"CONSTLEN": (0, 7, 2), "ENABLED": (8, 8)}),
    "SP_CS_NDRANGE_0": Register(
        0xB990,
        {
            "KERNELDIM": (0, 1),
            "LOCALSIZEX": (2, 11),
            "LOCALSIZEY": (12, 21),
            "LOCALSIZEZ": (22, 31),
        },
    ),
    **{f"SP_CS_NDRANGE_{i}": Register(0xB990 + i) for i in range(1, 7)},
    "SP_CS_CONST_CONFIG_0": Register(0xB997, _IDS),
    "SP_CS_WGE_CNTL": Register(0xB998, _WAVES),
    **{f"SP_CS_KERNEL_GROUP_{axis}": Register(0xB999 + i) for i, axis in enumerate("XYZ")},
    "HLSQ_CS_CTRL_REG1": Register(0xB9D0, _LOCAL_BUFFER),
    "SP_UPDATE_CNTL": Register(0xBB08, {name: (bit, bit) for bit, name in enumerate(_STAGES)}),
    "HLSQ_SHARED_CONSTS": Register(0xBB11),
    "HLSQ_UNKNOWN_BE00": Register(0xBE00),
    "HLSQ_UNKNOWN_BE01": Register(0xBE01),
    "HLSQ_DBG_ECO_CNTL": Register(0xBE04),
}

WORDS: dict[str, Fields] = {
    "A6XX_TEX_SAMP_0": {"XY_MAG": (1, 2), "XY_MIN": (3, 4), "WRAP_S": (5, 7), "WRAP_T": (8, 10)},
    "A6XX_TEX_SAMP_1": {"UNNORM_COORDS": (5, 5)},
    "A6XX_TEX_CONST_0": {
        "SWIZ_X": (4, 6),
        "SWIZ_Y": (7, 9),
        "SWIZ_Z": (10, 12),
        "SWIZ_W": (13, 15),
        "FMT": (22, 29),
    },
    "A6XX_TEX_CONST_1": {"WIDTH": (0, 14), "HEIGHT": (15, 29)},
    "A6XX_TEX_CONST_2": {"PITCH": (7, 28), "TYPE": (29, 31)},
    "A6XX_TEX_CONST_5": {"BASE_HI": (0, 16), "DEPTH": (17, 29)},
    "CP_LOAD_STATE6_0": {
        "DST_OFF": (0, 13),
        "STATE_TYPE": (14, 15),
        "STATE_SRC": (16, 17),
        "STATE_BLOCK": (18, 21),
        "NUM_UNIT": (22, 31),
    },
    "CP_REG_TO_MEM_0": {"REG": (0, 17), "CNT": (18, 29), "64B": (30, 30)},
    "CP_EVENT_WRITE_0": {"EVENT": (0, 7)},
    "CP_SET_MARKER_0": {"MODE": (0, 3)},
}
"""Of descriptors and packets. The last number of a name is the word's position."""

ENUMS = {
    "ISAMMODE_GL": 2,
    "CLAMP_ROUND_TRUNCATE": 1,
    "RM6_COMPUTE": 8,
    "CACHE_FLUSH_TS": 4,
    "CACHE_INVALIDATE": 49,
    "LABEL": 63,
    "ST6_SHADER": 0,
    "ST6_CONSTANTS": 1,
    "ST6_UAV": 3,
    "SS6_INDIRECT": 2,
    "SB6_CS_TEX": 5,
    "SB6_CS_SHADER": 13,
    "A6XX_TEX_2D": 1,
    "A6XX_TEX_NEAREST": 0,
    "A6XX_TEX_CLAMP_TO_BORDER": 3,
    **{f"A6XX_TEX_{channel}": number for number, channel in enumerate("XYZW")},
    "FMT6_16_16_16_16_FLOAT": 0x62,
    "FMT6_32_32_32_32_FLOAT": 0x82,
}
NO_REGISTER = 63 * 4


def _fields(name: str) -> Fields:
    return WORDS[name] if name in WORDS else REGISTERS[name].fields


def pack(name: str, **values: int | str) -> int:
    """A word with these fields. A value may be a name in `ENUMS`."""
    word = 0
    for field, given in values.items():
        low, high, dropped = (*_fields(name)[field], 0)[:3]
        value = ENUMS[given] if isinstance(given, str) else given
        if value % (1 << dropped) or not 0 <= value >> dropped < 2 << high - low:
            raise ValueError(f"{value} does not fit {name}.{field}")
        word |= value >> dropped << low
    return word


def unpack(name: str, word: int) -> dict[str, int]:
    """Raises ValueError if a bit is set outside the known fields."""
    values, rest = {}, word
    for field, (low, high, *dropped) in _fields(name).items():
        mask = (2 << high) - (1 << low)
        values[field], rest = (word & mask) >> low << sum(dropped), rest & ~mask
    if rest:
        raise ValueError(f"{name} has the unknown bits {rest:#x}")
    return values
