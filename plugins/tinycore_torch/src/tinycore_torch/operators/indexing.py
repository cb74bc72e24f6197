"""Operators that read and write at positions held in tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinycore import Tensor, dtypes
from tinycore_torch.memory import DEVICE
from tinycore_torch.operators.shapes import along
from tinycore_torch.operators.table import Operands, lowers, refuse, sizes

Indices = Sequence[Tensor | None]


def _checked(index: Tensor, size: int, error: type[Exception], wraps: bool = False) -> Tensor:
    outside = (index < (-size if wraps else 0)) | (index >= size)
    refuse(outside, error, f"index out of range for a dimension of size {size}")
    return (index < 0).where(index + size, index) if wraps else index


def _key(x: Tensor, indices: Indices) -> tuple[Any, ...]:
    if any(at is not None and at.dtype in (dtypes.bool, dtypes.uint8) for at in indices):
        raise NotImplementedError("a mask as an index")
    return tuple(
        slice(None) if at is None else _checked(at, size, IndexError, wraps=True)
        for at, size in zip(indices, sizes(x))
    )


@lowers("embedding")
def embedding(weight: Tensor, indices: Tensor, *gradient_options: Any) -> Tensor:
    return weight[_checked(indices, sizes(weight)[0], IndexError)]


@lowers("embedding_dense_backward", Operands.WIDENED)
def embedding_backward(
    gradient: Tensor, indices: Tensor, count: int, padding: int, scale_by_frequency: bool
) -> Tensor:
    width, rows = sizes(gradient)[-1], indices.reshape(-1, 1)
    gradient = gradient.reshape(-1, width)
    if scale_by_frequency:
        gradient = gradient / (rows == rows.T).sum(1, keepdim=True)
    rows = (rows == padding).where(count, rows)  # out of range, so it is dropped
    table = Tensor.zeros(count, width, dtype=gradient.dtype, device=DEVICE)
    return table.scatter_reduce(0, rows.expand(gradient.shape), gradient, "sum")


@lowers("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x[along(dim, x, _checked(index.reshape(-1), sizes(x)[dim], IndexError))]


@lowers("index.Tensor _unsafe_index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    return x[_key(x, indices)]


@lowers("index_put _unsafe_index_put")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    mask, *more = indices
    if mask is not None and mask.dtype is dtypes.bool and not more and values.numel() == 1:
        mask, value = mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), values.reshape(())
        return mask.where(x + value if accumulate else value, x)
    key = _key(x, indices)
    if accumulate:
        places = Tensor.arange(x.numel(), dtype="int64", device=DEVICE).reshape(x.shape)[key]
        added = values.expand(places.shape).reshape(-1)
        return x.reshape(-1).scatter_reduce(0, places.reshape(-1), added, "sum").reshape(x.shape)
    result = x.clone()
    result[key] = values
    return result


@lowers("gather")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return x.gather(dim, _checked(index, sizes(x)[dim], RuntimeError))


@lowers("scatter.src scatter.value")
def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float) -> Tensor:
    return x.scatter(dim, _checked(index, sizes(x)[dim], RuntimeError), source)


@lowers("scatter_add scatter_reduce.two", Operands.WIDENED)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: Any = "sum", include_self: bool = True
) -> Tensor:
    if how == "mean" and not x.is_floating_point():
        raise NotImplementedError("the mean of integers")
    index = _checked(index, sizes(x)[dim], RuntimeError)
    return x.scatter_reduce(dim, index, source, how, include_self)
