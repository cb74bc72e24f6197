"""The simulated cards, as the kernel's topology would describe them."""

from __future__ import annotations

_RDNA = {
    "simd_per_cu": 2,
    "simd_arrays_per_engine": 2,
    "max_waves_per_simd": 16,
    "wave_front_size": 32,
    "lds_size_in_kb": 64,
    "max_slots_scratch_cu": 32,
    "num_xcc": 1,
}
_CDNA = _RDNA | {
    "simd_per_cu": 4,
    "simd_arrays_per_engine": 1,
    "max_waves_per_simd": 8,
    "wave_front_size": 64,
    "array_count": 32,
    "num_xcc": 8,
}


def _card(family: dict[str, int], **properties: int) -> dict[str, int]:
    return family | {"mem_banks_count": 1, "vendor_id": 0x1002} | properties


CARDS = {
    # Radeon RX 7900 XTX
    "gfx1100": _card(
        _RDNA,
        gfx_target_version=110000,
        device_id=0x744C,
        simd_count=192,
        array_count=12,
        max_engine_clk_fcompute=2500,
        ctl_stack_size=0xA000,
        cwsr_size=0x2BEA000,
    ),
    # Radeon RX 9070 XT
    "gfx1201": _card(
        _RDNA,
        gfx_target_version=120001,
        device_id=0x7550,
        simd_count=128,
        array_count=8,
        max_engine_clk_fcompute=2970,
        ctl_stack_size=0x7000,
        cwsr_size=0x1D47000,
    ),
    # Instinct MI300X
    "gfx942": _card(
        _CDNA,
        gfx_target_version=90402,
        device_id=0x74A1,
        simd_count=1216,
        max_engine_clk_fcompute=2100,
        ctl_stack_size=0x3000,
        cwsr_size=0x1621000,
    ),
    # Instinct MI355X
    "gfx950": _card(
        _CDNA,
        gfx_target_version=90500,
        device_id=0x75A3,
        simd_count=1024,
        lds_size_in_kb=160,
        max_engine_clk_fcompute=2400,
        ctl_stack_size=0x3000,
        cwsr_size=0x15A3000,
    ),
}
MEMORY = {"heap_type": 1, "size_in_bytes": 8 << 30, "width": 384, "mem_clk_max": 1250}
"""Less than the cards have, since it is the host's."""
