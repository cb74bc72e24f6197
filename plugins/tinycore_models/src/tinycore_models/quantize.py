"""Rounds a weight matrix to 8 or 4 bits, with no calibration."""

from __future__ import annotations

from tinycore import Tensor, dtypes
from tinycore_models.matrices import Blocks, Dense, Matrix, ScaledColumns, ScaledRows, bit_fields

VERSION = 1
"""Part of the key of a remembered perplexity. Raise it when the rounding changes."""
_BLOCK = 32


def _steps(values: Tensor, step: Tensor) -> Tensor:
    return (values / (step == 0).where(1, step)).round()


def _to_int8(matrix: Matrix) -> Matrix:
    values = matrix.values()
    scales = (values.abs().max(1) / 127).realize()
    return ScaledRows(_steps(values, scales.unsqueeze(1)).cast(dtypes.int8).realize(), scales)


def _table_to_int8(matrix: Matrix) -> Matrix:
    """The last layer's output has a few huge elements, which magnify their columns' errors.

    Those columns vary little, so each is first centred and stretched to the same range.
    """
    values = matrix.values()
    offsets = values.mean(0).realize()
    scales = (values - offsets).abs().max(0).realize()
    even = (values - offsets) / (scales == 0).where(1, scales)
    return ScaledColumns(_to_int8(Dense(even)), scales, offsets)


def _from_int4(packed: Tensor, steps: Tensor, least: Tensor) -> Tensor:
    steps, least = (x.float()[..., None, None] for x in (steps, least))
    return bit_fields(packed, 4).float() * steps + least


def _to_int4(matrix: Matrix) -> Matrix:
    """Each block has 16 even levels from its least weight to its greatest."""
    values = matrix.values().reshape(matrix.shape[0], -1, _BLOCK)
    least = values.min(2).half().realize()
    steps = ((values.max(2) - least.float()) / 15).half().realize()
    codes = _steps(values - least.float().unsqueeze(2), steps.float().unsqueeze(2))
    low, high = codes.clip(0, 15).cast(dtypes.uint8).chunk(2, 2)
    return Blocks(matrix.shape, _from_int4, [(low | (high << 4)).realize(), steps, least])


def quantized(matrix: Matrix, scheme: str, is_table: bool = False) -> Matrix:
    """Under int4, 8 bits stay for rows that are not whole blocks, and for the tables of tokens."""
    if scheme not in ("int8", "int4"):
        raise ValueError(f"the quantization {scheme!r} is unknown; supported are int8, int4")
    if is_table:
        return _table_to_int8(matrix)
    if scheme == "int8" or matrix.shape[1] % _BLOCK:
        return _to_int8(matrix)
    return _to_int4(matrix)
