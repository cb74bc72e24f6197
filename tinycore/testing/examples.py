"""Checks of one tensor expression against NumPy, which go through the target's own schedule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinycore.ir.dtype import DType, dtypes
from tinycore.ir.numbers import Array, convert
from tinycore.tensor.tensor import Tensor
from tinycore.testing.audit import audited
from tinycore.testing.checks import Check, require
from tinycore.testing.comparison import expect, scaled_to
from tinycore.testing.subject import Subject

_RELATIVE = {64: 1e-12, 32: 2e-5, 16: 1e-2}


class Given(NamedTuple):
    """Random values: integers from `low` to below `high`, or normal ones if those are not set."""

    shape: tuple[int, ...]
    dtype: DType = dtypes.float32
    low: int = 0
    high: int = 0

    def values(self, seed: int) -> Array:
        rng = np.random.default_rng(seed)
        if self.high:
            return convert(rng.integers(self.low, self.high, self.shape), self.dtype)
        return convert(rng.normal(size=self.shape), self.dtype)


def floats(*shape: int, dtype: DType = dtypes.float32) -> Given:
    return Given(shape, dtype)


def integers(*shape: int, low: int = -50, high: int = 50, dtype: DType = dtypes.int32) -> Given:
    return Given(shape, dtype, low, high)


def widened(x: Array) -> Array:
    return x.astype(np.float64 if x.dtype.kind == "f" else np.int64)


def _tensor(values: Array, dtype: DType) -> Tensor:
    return Tensor(values).cast(dtype).realize()


def compare(what: str, got: Any, expected: Any, bits: int = 32) -> None:
    """Tensors, or tuples of them. `bits` is the width of the narrowest float that they come of."""
    if isinstance(got, tuple):
        for number, pair in enumerate(zip(got, expected, strict=True)):
            compare(f"{what}, result {number}", *pair, bits)
        return
    expected = np.asarray(expected)
    expect(what, got.numpy(), expected, scaled_to(expected, _RELATIVE[max(bits, 16)]))


def example(
    name: str,
    on_tensors: Callable[..., Any],
    on_arrays: Callable[..., Any] | None,
    *given: Given | Array,
    quick: bool = False,
) -> Check:
    """With no `on_arrays`, NumPy spells it the same way."""
    types = [x.dtype if isinstance(x, Given) else dtypes.float32 for x in given]

    def body(subject: Subject) -> None:
        for dtype in types:
            require(subject.has(dtype), dtype.name)
        arrays: Sequence[Array] = [
            x.values(seed) if isinstance(x, Given) else x.astype(np.float32)
            for seed, x in enumerate(given)
        ]
        with np.errstate(all="ignore"):
            expected = (on_arrays or on_tensors)(*map(widened, arrays))
        bits = min((dtype.bits for dtype in types if dtype.kind == "f"), default=32)
        what = ", ".join(f"{dtype.name}{list(x.shape)}" for x, dtype in zip(arrays, types))
        compare(f"of {what}", on_tensors(*map(_tensor, arrays, types)), expected, bits)

    return audited(name, body, quick)
