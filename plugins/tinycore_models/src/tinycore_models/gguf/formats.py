"""GGUF's tensor types: the fields of a block, and the Tensor expression that gives its weights.

A field is a tensor of rows, by blocks, by the field's elements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinycore import DeviceError, DType, Tensor, dtypes
from tinycore_models.matrices import Blocks, Dense, Matrix, bit_fields

Bytes = NDArray[np.uint8]


class Field(NamedTuple):
    dtype: DType
    length: int
    repack: Callable[[Bytes], Bytes] | None = None

    def of(self, blocks: Bytes, offset: int) -> Tensor:
        """In place, if the device can read the host's memory."""
        size = self.dtype.itemsize
        own = blocks[..., offset : offset + self.length * size]
        if self.repack is not None:
            return Tensor(self.repack(own))
        try:
            shape = (*blocks.shape[:2], blocks.shape[2] // size)
            whole = Tensor.from_blob(blocks.ctypes.data, shape, dtype=self.dtype)
        except DeviceError:
            return Tensor(own).bitcast(self.dtype).realize()
        return whole[..., offset // size : offset // size + self.length]


class Format(NamedTuple):
    name: str
    weights: int
    """In one block."""
    fields: tuple[Field, ...]
    decode: Callable[..., Tensor] | None = None

    @property
    def size(self) -> int:
        return sum(x.length * x.dtype.itemsize for x in self.fields)

    def matrix(self, blocks: Bytes) -> Matrix:
        shape, fields, offset = (len(blocks), blocks.shape[1] * self.weights), [], 0
        for field in self.fields:
            fields.append(field.of(blocks, offset))
            offset += field.length * field.dtype.itemsize
        if self.decode is None:
            return Dense(fields[0].reshape(shape))
        return Blocks(shape, self.decode, fields)


def _split(field: Tensor, *sizes: int) -> Tensor:
    return field.reshape(*field.shape[:2], *sizes)


def _q8_0(scale: Tensor, codes: Tensor) -> Tensor:
    return codes.float() * scale.float()


def _q4_0(scale: Tensor, packed: Tensor) -> Tensor:
    return (bit_fields(packed, 4) - 8).float() * _split(scale.float(), 1, 1)


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> Tensor:
    """`high` has a bit for each weight, in order."""
    top = (high.int().unsqueeze(3) >> Tensor.arange(16, device=high.device)) & 1
    return ((bit_fields(low, 4) | (top << 4)) - 16).float() * _split(scale.float(), 1, 1)


def _six_bit_scales(packed: Bytes) -> Bytes:
    """Eight scales and eight minima, a byte each, from the twelve bytes that hold them.

    The first four of each are the low bits of bytes 0-3 and 4-7. The others have their top two
    bits above those, and their low four bits in the halves of bytes 8-11.
    """
    halves = packed[..., :8].reshape(*packed.shape[:2], 2, 4)
    nibbles = np.stack([packed[..., 8:] & 15, packed[..., 8:] >> 4], 2)
    return np.concatenate([halves & 63, nibbles | (halves >> 6 << 4)], 3)


def _with_minima(codes: Tensor, scale: Tensor, minimum: Tensor, factors: Tensor) -> Tensor:
    """Eight runs of 32 weights, as four pairs."""
    scales = _split(scale.float() * factors[:, :, 0].float(), 4, 2, 1)
    minima = _split(minimum.float() * factors[:, :, 1].float(), 4, 2, 1)
    return codes.float() * scales - minima


def _q4_k(scale: Tensor, minimum: Tensor, factors: Tensor, packed: Tensor) -> Tensor:
    return _with_minima(bit_fields(_split(packed, 4, 32), 4), scale, minimum, factors)


def _q5_k(scale: Tensor, minimum: Tensor, factors: Tensor, high: Tensor, low: Tensor) -> Tensor:
    codes = bit_fields(_split(low, 4, 32), 4) | (_split(bit_fields(high, 1), 4, 2, 32) << 4)
    return _with_minima(codes, scale, minimum, factors)


def _q6_k(low: Tensor, high: Tensor, factors: Tensor, scale: Tensor) -> Tensor:
    """Sixteen runs of 16 weights. Each half of them has 64 bytes of `low` and 32 of `high`."""
    runs = (2, 2, 2, 2)
    bottom = _split(bit_fields(_split(low, 2, 64), 4), *runs, 16)
    top = _split(bit_fields(_split(high, 2, 32), 2), *runs, 16)
    return ((bottom | (top << 4)) - 32).float() * _split(scale.float() * factors.float(), *runs, 1)


def _bytes(length: int) -> Field:
    return Field(dtypes.uint8, length)


_HALF = Field(dtypes.float16, 1)
_K_SCALES = (_HALF, _HALF, Field(dtypes.uint8, 12, _six_bit_scales))

FORMATS = {
    0: Format("F32", 1, (Field(dtypes.float32, 1),)),
    1: Format("F16", 1, (_HALF,)),
    30: Format("BF16", 1, (Field(dtypes.bfloat16, 1),)),
    8: Format("Q8_0", 32, (_HALF, Field(dtypes.int8, 32)), _q8_0),
    2: Format("Q4_0", 32, (_HALF, _bytes(16)), _q4_0),
    6: Format("Q5_0", 32, (_HALF, Field(dtypes.uint16, 2), _bytes(16)), _q5_0),
    12: Format("Q4_K", 256, (*_K_SCALES, _bytes(128)), _q4_k),
    13: Format("Q5_K", 256, (*_K_SCALES, _bytes(32), _bytes(128)), _q5_k),
    14: Format("Q6_K", 256, (_bytes(128), _bytes(64), Field(dtypes.int8, 16), _HALF), _q6_k),
}
OTHER_FORMATS = {
    **{3: "Q4_1", 7: "Q5_1", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 15: "Q8_K", 16: "IQ2_XXS"},
    **{17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S"},
    **{23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M"},
    **{34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"},
}
