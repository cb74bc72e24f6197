"""The Adreno chips that this package knows. The figures are from Mesa's `freedreno_devices.py`."""

from __future__ import annotations

from dataclasses import dataclass

from tinycore.backend import DeviceError

DEFAULT_CHIP = "a630"
TUNING_REGISTERS = (
    "TPL1_DBG_ECO_CNTL",
    "SP_CHICKEN_BITS",
    "SP_DBG_ECO_CNTL",
    "HLSQ_DBG_ECO_CNTL",
    "UCHE_CLIENT_PF",
    "UCHE_UNKNOWN_0E12",
)


@dataclass(frozen=True)
class Chip:
    number: int
    cores: int
    fibers: int
    """The most work items that one core holds. Each needs private memory of its own."""
    registers: int
    """A core has this many registers of four words, for each of 128 work items."""
    cached_code: int
    """The instruction cache, in units of 16 instructions."""
    second_pipe: bool
    """Whether it has a low-priority compute pipe, and so two copies of some launch registers."""
    tuning: tuple[int, ...]
    """What Qualcomm's driver writes to the undocumented `TUNING_REGISTERS`."""

    @property
    def name(self) -> str:
        return f"a{self.number}"


CHIPS = {
    chip.name: chip
    for chip in (
        Chip(618, 1, 2048, 96, 64, False, (0x108000, 0x430, 0, 0x80000, 4, 1)),
        Chip(619, 1, 2048, 96, 64, False, (0x108000, 0x430, 0, 0x80000, 4, 1)),
        Chip(630, 2, 2048, 96, 64, False, (0x108000, 0x1430, 0, 0x80000, 4, 0x10000001)),
        Chip(640, 2, 8192, 96, 64, False, (0x8000, 0x420, 0, 0, 4, 1)),
        Chip(650, 3, 4096, 64, 127, False, (0x1008000, 0x1400, 0x1000000, 0, 4, 1)),
        Chip(660, 3, 4096, 64, 127, True, (0x5008000, 0x1400, 0x1000000, 0, 0x84, 1)),
    )
}


def chip_named(name: str) -> Chip:
    if name not in CHIPS:
        raise DeviceError(
            f"tinygrad_qcom does not know the Adreno {name!r}; it knows {', '.join(CHIPS)}. "
            "On another chip, install tinycore_opencl and use DEV=CL"
        )
    return CHIPS[name]


def chip_with_id(chip_id: int) -> Chip:
    """KGSL's id has a byte each for the core, major, minor and patch numbers."""
    digits = chip_id.to_bytes(4, "big")[:3]
    return chip_named(
        f"a{''.join(map(str, digits))}" if max(digits) < 10 else f"with the id {chip_id:#x}"
    )
