"""Operators that reduce, scan or sort along axes."""

from __future__ import annotations

import math
from typing import Any

from tinycore import Tensor
from tinycore_torch.operators.table import Operands, lowers

PROMOTED, WIDENED = Operands.PROMOTED, Operands.WIDENED


def _axes(x: Tensor, dim: Any) -> Any:
    """To PyTorch an empty list means every axis."""
    if isinstance(dim, list | tuple):
        dim = tuple(dim) or None
    return dim if x.ndim else None


def _reduction(names: str, method: Any, operands: Operands = Operands.GIVEN) -> None:
    @lowers(names, operands)
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        return method(x, _axes(x, dim), keepdim)


_reduction("sum sum.dim_IntList", Tensor.sum, PROMOTED)
_reduction("mean mean.dim", Tensor.mean, PROMOTED)
_reduction("prod prod.dim_int", Tensor.prod, PROMOTED)
_reduction("logsumexp", Tensor.logsumexp, PROMOTED)
_reduction("amax max", Tensor.max)
_reduction("amin min", Tensor.min)
_reduction("argmax", Tensor.argmax)
_reduction("argmin", Tensor.argmin)
_reduction("any any.dim", Tensor.any)
_reduction("all all.dim", Tensor.all)
lowers("cummax")(Tensor.cummax)
lowers("cummin")(Tensor.cummin)
lowers("topk")(Tensor.topk)


@lowers("any.dims")
def any_of(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.any(dim if dim is None else tuple(dim), keepdim)


@lowers("max.dim")
def largest(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.max(dim, keepdim), x.argmax(dim, keepdim)


@lowers("min.dim")
def smallest(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.min(dim, keepdim), x.argmin(dim, keepdim)


@lowers("var.correction", WIDENED)
def variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    return x.var(_axes(x, dim), keepdim, 1 if correction is None else correction)


@lowers("var_mean.correction", WIDENED)
def variance_and_mean(
    x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return variance(x, dim, correction, keepdim), x.mean(_axes(x, dim), keepdim)


@lowers("linalg_vector_norm", PROMOTED)
def norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    axes = _axes(x, dim)
    if math.isinf(order):
        return (Tensor.max if order > 0 else Tensor.min)(x.abs(), axes, keepdim)
    if order == 0:
        return (x != 0).sum(axes, keepdim)
    return (x.abs() ** order).sum(axes, keepdim) ** (1 / order)


@lowers("cumsum", PROMOTED)
def running_sum(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return x.cumsum(dim)


@lowers("cumprod", PROMOTED)
def running_product(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return x.cumprod(dim)


@lowers("sort sort.stable")
def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return x.sort(dim, descending)


@lowers("_softmax", WIDENED)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return x.softmax(dim)


@lowers("_safe_softmax", PROMOTED)
def safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A row that is wholly masked gives zeros."""
    top = x.max(dim, keepdim=True)
    weights = (x - (top == -math.inf).where(0, top)).exp()
    total = weights.sum(dim, keepdim=True)
    return weights / (total == 0).where(1, total)


@lowers("_log_softmax", WIDENED)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return x.log_softmax(dim)


@lowers("_softmax_backward_data", WIDENED)
def softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    return y * (gradient - (gradient * y).sum(dim, keepdim=True))


@lowers("_log_softmax_backward_data", WIDENED)
def log_softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    return gradient - y.exp() * gradient.sum(dim, keepdim=True)
