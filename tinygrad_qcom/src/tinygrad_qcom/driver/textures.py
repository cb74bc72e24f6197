"""Descriptors of linear RGBA images, and the sampler through which they are read."""

from __future__ import annotations

from tinycore.backend import Image
from tinygrad_qcom.driver.abi.pm4 import words
from tinygrad_qcom.driver.abi.registers import pack

DESCRIPTOR_BYTES = 64
ADDRESS_OFFSET = 16
ADDRESS_TAG = pack("A6XX_TEX_CONST_5", DEPTH=1) << 32
"""The depth shares a word with the high bits of the address."""
ALIGNMENT = 64
"""Of an image's address and of its pitch."""
BORDER_BYTES = 128
"""A border colour in every format. Zeros are zero in each."""
FORMATS = {16: "FMT6_16_16_16_16_FLOAT", 32: "FMT6_32_32_32_32_FLOAT"}

SAMPLER = words(
    pack(
        "A6XX_TEX_SAMP_0",
        XY_MAG="A6XX_TEX_NEAREST",
        XY_MIN="A6XX_TEX_NEAREST",
        WRAP_S="A6XX_TEX_CLAMP_TO_BORDER",
        WRAP_T="A6XX_TEX_CLAMP_TO_BORDER",
    ),
    pack("A6XX_TEX_SAMP_1", UNNORM_COORDS=1),
    0,
    0,
)


def descriptor(image: Image) -> bytes:
    """All but its address."""
    channels = {f"SWIZ_{x}": f"A6XX_TEX_{x}" for x in "XYZW"}
    return words(
        pack("A6XX_TEX_CONST_0", FMT=FORMATS[image.dtype.bits], **channels),
        pack("A6XX_TEX_CONST_1", WIDTH=image.width, HEIGHT=image.height),
        pack("A6XX_TEX_CONST_2", PITCH=image.pitch, TYPE="A6XX_TEX_2D"),
    ).ljust(DESCRIPTOR_BYTES, b"\0")
