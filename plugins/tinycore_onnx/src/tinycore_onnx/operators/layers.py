"""Matrix products and normalisations."""

from __future__ import annotations

from typing import Any

from tinycore import Tensor
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.values import along, dtype_for, from_front, shape_of, widened


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    y = (a.transpose(-2, -1) if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else c * beta)
    return y.cast(a.dtype)


@operator("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    return Tensor.einsum(equation, *xs).cast(xs[0].dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting, on the device."""
    rest, result = widened(x), Tensor.ones(x.shape[:-2], dtype=widened(x).dtype)
    for size in range(shape_of(x)[-1], 0, -1):
        best = rest[..., 0].abs().argmax(-1, keepdim=True)
        is_best = (Tensor.arange(size) == best)[..., None]
        row = is_best.where(rest, 0).sum(-2, keepdim=True)
        pivot, others = row[..., :1], is_best.where(rest[..., :1, :], rest)[..., 1:, :]
        result = result * pivot[..., 0, 0] * (best[..., 0] == 0).where(1, -1)
        factors = others[..., :1] / (pivot == 0).where(1, pivot)
        rest = (others[..., 1:] - factors * row[..., 1:]).contiguous()
    return result.cast(x.dtype)


def _standardized(
    x: Tensor, axes: tuple[int, ...], epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the inverse standard deviation."""
    x = widened(x)
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    inverse = (centred.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return centred * inverse, mean, inverse


def _per_channel(x: Tensor, like: Tensor) -> Tensor:
    return along(x, 1, like.ndim) if x.ndim == 1 and like.ndim > 1 else x


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    y, *statistics = _standardized(x, tuple(range(from_front(axis, x.ndim), x.ndim)), epsilon)
    y = y.cast(x.dtype) * scale
    return y if bias is None else y + bias, *(z.cast(dtype_for(stash_type)) for z in statistics)


@operator("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    y, axes = widened(x), tuple(range(from_front(axis, x.ndim), x.ndim))
    return (y * (y.square().mean(axes, keepdim=True) + epsilon).rsqrt()).cast(x.dtype) * scale


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    y, _, _ = _standardized(x, tuple(range(2, x.ndim)), epsilon)
    return (y * _per_channel(scale, x) + _per_channel(bias, x)).cast(x.dtype)


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    y, _, _ = _standardized(x.reshape(x.shape[0], num_groups, -1), (2,), epsilon)
    # In opset 18 there is one of each for a group, and later one for a channel.
    scale, bias = (z.repeat_interleave(shape_of(x)[1] // shape_of(z)[0]) for z in (scale, bias))
    return (y.reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x)).cast(x.dtype)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 0,
    node: Any,
) -> tuple[Tensor, ...]:
    further: tuple[Tensor, ...] = ()
    if training_mode or any(node.outputs[1:]):
        running, axes = (mean, variance), (0, *range(2, x.ndim))
        variance, mean = widened(x).var_mean(axes, correction=0)
        further = tuple(
            (old * momentum + new * (1 - momentum)).cast(old.dtype)
            for old, new in zip(running, (mean, variance))
        )
        further += (mean, variance)
    factor = _per_channel(scale * (widened(variance) + epsilon).rsqrt(), x)
    return ((x - _per_channel(mean, x)) * factor + _per_channel(bias, x)).cast(x.dtype), *further


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    y = widened(x)
    norm = (y.abs() ** p).sum(axis, keepdim=True)
    return (y / (norm == 0).where(1, norm) ** (1 / p)).cast(x.dtype)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    margins = [None, ((size - 1) // 2, size // 2), *[None] * (x.ndim - 2)]
    squares = widened(x).square().pad(margins).unfold(1, size, 1).sum(-1)
    return (x / (bias + alpha / size * squares) ** beta).cast(x.dtype)
