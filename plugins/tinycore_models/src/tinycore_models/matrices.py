"""Weight matrices of `outputs` rows and `inputs` columns, which stay in their stored form.

Each is widened to float32 by an expression, so that happens inside the kernel that reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tinycore import Tensor


class Matrix(Protocol):
    @property
    def shape(self) -> tuple[Any, ...]: ...

    def values(self) -> Tensor:
        """The whole matrix in float32, lazily."""

    def rows(self, which: Tensor) -> Tensor:
        """`values()[which]`."""

    def __call__(self, x: Tensor) -> Tensor:
        """`x @ values().T`, for a matrix `x`."""


class Dense:
    def __init__(self, weight: Tensor) -> None:
        self.weight, self.shape = weight, weight.shape

    def values(self) -> Tensor:
        return self.weight.float()

    def rows(self, which: Tensor) -> Tensor:
        return self.weight[which].float()

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight.T


class ScaledRows:
    """Integers with one scale a row, which is applied once to each sum."""

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self.codes, self.scales, self.shape = codes, scales, codes.shape

    def values(self) -> Tensor:
        return self.codes.float() * self.scales.unsqueeze(1)

    def rows(self, which: Tensor) -> Tensor:
        return self.codes[which].float() * self.scales[which].unsqueeze(1)

    def __call__(self, x: Tensor) -> Tensor:
        return (x @ self.codes.float().T) * self.scales


class ScaledColumns:
    """Another matrix with a scale and an offset for each column, which are applied to the input."""

    def __init__(self, inner: Matrix, scales: Tensor, offsets: Tensor) -> None:
        self.inner, self.scales, self.offsets, self.shape = inner, scales, offsets, inner.shape

    def values(self) -> Tensor:
        return self.inner.values() * self.scales + self.offsets

    def rows(self, which: Tensor) -> Tensor:
        return self.inner.rows(which) * self.scales + self.offsets

    def __call__(self, x: Tensor) -> Tensor:
        return self.inner((x * self.scales).contiguous()) + (x * self.offsets).sum(1, keepdim=True)


class Blocks:
    """`decode(*fields)` gives the weights in order, on any axes after the first, the row."""

    def __init__(
        self, shape: tuple[int, ...], decode: Callable[..., Tensor], fields: Sequence[Tensor]
    ) -> None:
        self.shape, self.decode, self.fields = shape, decode, fields

    def values(self) -> Tensor:
        return self.decode(*self.fields).reshape(self.shape)

    def rows(self, which: Tensor) -> Tensor:
        return self.decode(*(x[which] for x in self.fields)).reshape(*which.shape, self.shape[1])

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[0] != 1:
            return x @ self.values().T
        # With the blocks as axes of the sum, a scale is read once a block.
        weights = self.decode(*self.fields)
        products = weights * x.reshape(1, *weights.shape[1:])
        return products.sum(tuple(range(1, weights.ndim))).unsqueeze(0)


def bit_fields(packed: Tensor, bits: int) -> Tensor:
    """The fields of `bits` bits in each byte, lowest first, on a new axis before the last."""
    shifts = Tensor.arange(0, 8, bits, device=packed.device).unsqueeze(1)
    return (packed.unsqueeze(-2).int() >> shifts) & ((1 << bits) - 1)
