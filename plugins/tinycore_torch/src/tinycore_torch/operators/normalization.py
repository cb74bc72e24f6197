"""Layer, group and batch norms, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tinycore import Tensor
from tinycore_torch.memory import DEVICE
from tinycore_torch.operators.table import Operands, lowers, sizes

WIDENED = Operands.WIDENED
Maybe = Tensor | None
Axes = tuple[int, ...]


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes, keepdim=True)
    return mean, (x - mean).square().mean(axes, keepdim=True)


def _affine(x: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Tensor, *vectors: Maybe) -> list[Any]:
    return [v if v is None else v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors]


def _but_channels(x: Tensor) -> Axes:
    return (0, *range(2, x.ndim))


@lowers("native_layer_norm", WIDENED)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float
) -> tuple[Tensor, ...]:
    mean, variance = _moments(x, tuple(range(-len(shape), 0)))
    scale = (variance + eps).rsqrt()
    return _affine((x - mean) * scale, weight, bias), mean, scale


@lowers("native_layer_norm_backward", WIDENED)
def layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Maybe,
    bias: Maybe,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    outer, inner = tuple(range(x.ndim - len(shape))), tuple(range(-len(shape), 0))
    normal, weighted = (x - mean) * scale, _affine(gradient, weight, None)
    along_normal = (weighted * normal).mean(inner, keepdim=True)
    of_x = (weighted - weighted.mean(inner, keepdim=True) - normal * along_normal) * scale
    return of_x, (gradient * normal).sum(outer), gradient.sum(outer)


@lowers("native_group_norm", WIDENED)
def group_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    batch: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    grouped = x.reshape(batch, groups, -1)
    normal, mean, scale = layer_norm(grouped, sizes(grouped)[-1:], None, None, eps)
    result = _affine(normal.reshape(x.shape), *_by_channel(x, weight, bias))
    return result, mean.squeeze(-1), scale.squeeze(-1)


def _normalized(x: Tensor, mean: Tensor, scale: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
    mean, scale, bias = _by_channel(x, mean, _affine(scale.flatten(), weight, None), bias)
    return _affine(x - mean, scale, bias)


@lowers("_native_batch_norm_legit_no_training", WIDENED)
def batch_norm_in_inference(
    x: Tensor, weight: Maybe, bias: Maybe, mean: Tensor, variance: Tensor, rate: float, eps: float
) -> tuple[Tensor, ...]:
    unsaved = Tensor.zeros(0, device=DEVICE)
    return _normalized(x, mean, (variance + eps).rsqrt(), weight, bias), unsaved, unsaved


@lowers("_native_batch_norm_legit.no_stats", WIDENED)
def batch_norm_of_the_batch(
    x: Tensor, weight: Maybe, bias: Maybe, training: bool, rate: float, eps: float
) -> tuple[Tensor, ...]:
    mean, variance = _moments(x, _but_channels(x))
    scale = (variance + eps).rsqrt()
    return _normalized(x, mean, scale, weight, bias), mean.flatten(), scale.flatten()


@lowers("_native_batch_norm_legit_functional", WIDENED)
def batch_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    old_mean: Tensor,
    old_variance: Tensor,
    training: bool,
    rate: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if not training:
        results = batch_norm_in_inference(x, weight, bias, old_mean, old_variance, rate, eps)
        return *results, old_mean, old_variance
    count = math.prod(sizes(x)) // sizes(x)[1]
    mean, variance = (moment.flatten() for moment in _moments(x, _but_channels(x)))
    return (
        *batch_norm_of_the_batch(x, weight, bias, training, rate, eps),
        old_mean * (1 - rate) + mean * rate,
        old_variance * (1 - rate) + variance * count / (count - 1) * rate,
    )


@lowers("native_batch_norm_backward", WIDENED)
def batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Maybe,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    scale: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    if not training:
        mean, scale = running_mean, (running_variance + eps).rsqrt()
    mean, scale, weight = _by_channel(x, mean, scale, weight)
    axes, count, centred = _but_channels(x), math.prod(sizes(x)) // sizes(x)[1], x - mean
    of_bias = gradient.sum(axes, keepdim=True)
    of_weight = (gradient * centred).sum(axes, keepdim=True) * scale
    if training:
        gradient = gradient - of_bias * (1 / count) - centred * (of_weight * scale * (1 / count))
    return gradient * _affine(scale, weight, None), of_weight.flatten(), of_bias.flatten()
