"""Operators that make tensors, view them, or move their elements about."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tinycore import Tensor
from tinycore_torch.memory import DEVICE, DTYPES
from tinycore_torch.operators.table import Operands, lowers, sizes

WITH_RESULT = Operands.WITH_RESULT


def along(dim: int, x: Tensor, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), key)


def _filled(result: torch.Tensor, value: float) -> Tensor:
    return Tensor.full(tuple(result.shape), value, DTYPES[result.dtype], DEVICE)


@lowers("zeros zeros_like new_zeros", WITH_RESULT)
def zeros(result: torch.Tensor, *args: Any, **options: Any) -> Tensor:
    return _filled(result, 0)


@lowers("ones ones_like new_ones", WITH_RESULT)
def ones(result: torch.Tensor, *args: Any, **options: Any) -> Tensor:
    return _filled(result, 1)


@lowers("full full_like new_full scalar_tensor fill.Scalar", WITH_RESULT)
def full(result: torch.Tensor, *args: Any, **options: Any) -> Tensor:
    return _filled(result, args[-1])


@lowers("arange arange.start arange.start_step", WITH_RESULT)
def arange(result: torch.Tensor, *bounds: float, **options: Any) -> Tensor:
    start, step = (bounds[0] if len(bounds) > 1 else 0), (bounds[2] if len(bounds) > 2 else 1)
    counts = Tensor.arange(len(result), dtype="int64", device=DEVICE)
    return (counts.double() if result.is_floating_point() else counts) * step + start


@lowers("alias detach clone lift_fresh_copy _to_copy")
def same_values(x: Tensor, **options: Any) -> Tensor:
    return x


@lowers("copy")
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.expand(x.shape)


@lowers("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims", WITH_RESULT)
def reshape(result: torch.Tensor, x: Tensor, *args: Any) -> Tensor:
    return x.reshape(tuple(result.shape))


@lowers("expand", WITH_RESULT)
def expand(result: torch.Tensor, x: Tensor, size: Any, implicit: bool = False) -> Tensor:
    return x.expand(tuple(result.shape))


lowers("permute")(Tensor.permute)
lowers("transpose.int")(Tensor.transpose)
lowers("unfold")(Tensor.unfold)
lowers("flip")(Tensor.flip)
lowers("repeat")(Tensor.repeat)
lowers("tril")(Tensor.tril)
lowers("triu")(Tensor.triu)
lowers("split.Tensor split_with_sizes")(Tensor.split)


@lowers("t")
def turn(x: Tensor) -> Tensor:
    return x.transpose() if x.ndim == 2 else x


@lowers("diagonal")
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return x.diagonal(offset, dim1, dim2)


@lowers("select.int")
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return x[along(dim, x, index)]


@lowers("slice.Tensor")
def cut(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return x[along(dim, x, slice(*slice(start, end, step).indices(sizes(x)[dim])))]


@lowers("slice_scatter")
def slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    result = x.clone()
    result[along(dim, x, slice(*slice(start, end, step).indices(sizes(x)[dim])))] = source
    return result


@lowers("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    start = index % sizes(x)[dim]
    return slice_scatter(x, source.unsqueeze(dim), dim, start, start + 1)


@lowers("diagonal_scatter")
def diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    axes = [dim1 % x.ndim, dim2 % x.ndim]
    result, steps = x.clone(), Tensor.arange(sizes(source)[-1], device=DEVICE)
    matrices = result.permute([axis for axis in range(x.ndim) if axis not in axes] + axes)
    matrices[..., steps + max(-offset, 0), steps + max(offset, 0)] = source
    return result


@lowers("cat", WITH_RESULT)
def concatenate(result: torch.Tensor, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [x.cast(DTYPES[result.dtype]) for x in tensors if x.numel()]
    return Tensor.cat(*parts, dim=dim) if parts else _filled(result, 0)


@lowers("constant_pad_nd")
def pad(x: Tensor, margins: Sequence[int], value: float = 0) -> Tensor:
    return x.pad(tuple(margins), value=value).cast(x.dtype)
