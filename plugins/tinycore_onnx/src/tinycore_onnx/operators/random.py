"""Random numbers. They come from tinycore's generator, so `Tensor.manual_seed` replaces `seed`."""

from __future__ import annotations

from tinycore import Tensor, dtypes
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.values import Data, Ints, code_of, dtype_for


@operator("RandomUniform", "RandomUniformLike")
def uniform(
    like: Data = None,
    *,
    shape: Ints | None = None,
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    kind = dtype_for(dtype or (1 if like is None else code_of(like)))
    return Tensor.rand(like.shape if shape is None else shape, dtype=kind) * (high - low) + low


@operator("RandomNormal", "RandomNormalLike")
def normal(
    like: Data = None,
    *,
    shape: Ints | None = None,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    kind = dtype_for(dtype or (1 if like is None else code_of(like)))
    return Tensor.normal(like.shape if shape is None else shape, mean=mean, std=scale, dtype=kind)


@operator("Bernoulli")
def bernoulli(chance: Tensor, *, dtype: int = 0, seed: float = 0.0) -> Tensor:
    return (Tensor.rand(chance.shape) < chance).cast(dtype_for(dtype or code_of(chance)))


@operator("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float = 0.0
) -> Tensor:
    return logits.softmax(-1).multinomial(sample_size, replacement=True).cast(dtype_for(dtype))


@operator("Dropout")
def dropout(
    x: Tensor, ratio: float = 0.5, training_mode: int = 0, *, seed: int = 0, is_test: int = 0
) -> tuple[Tensor, Tensor]:
    if not training_mode or ratio == 0:
        return x, Tensor.ones(x.shape, dtype=dtypes.bool)
    kept = Tensor.rand(x.shape) >= ratio
    return kept.where(x / (1 - ratio), 0), kept
