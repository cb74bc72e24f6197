"""A small transformer with fixed weights and data, to compare how devices train it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinycore.ir.numbers import Array
from tinycore.nn.optim import Adam
from tinycore.tensor.jit import TinyJit
from tinycore.tensor.tensor import Tensor
from tinycore.testing import references

_LETTERS, _WIDTH, _HEADS, _LAYERS, _BATCH, _LENGTH = 16, 16, 2, 2, 2, 8
_LAYER = [(_WIDTH, 3 * _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, 2 * _WIDTH), (2 * _WIDTH, _WIDTH)]
_SHAPES = [(_LETTERS, _WIDTH), (_LENGTH, _WIDTH), (_WIDTH, _LETTERS), *_LAYER * _LAYERS]
_IN_HEADS = (_BATCH, _LENGTH, 3, _HEADS, -1)
TEXT = np.random.default_rng(0).integers(0, _LETTERS, (_BATCH, _LENGTH + 1)).astype(np.int32)


def first_weights() -> list[Array]:
    rng = np.random.default_rng(1)
    return [(rng.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32) for shape in _SHAPES]


def loss_of(weights: Sequence[Tensor], text: Tensor) -> Tensor:
    letters, places, output, *layers = weights
    x = letters[text[:, :-1]] + places
    for qkv, mix, up, down in zip(*[iter(layers)] * len(_LAYER)):
        query, key, value = (x.layernorm() @ qkv).reshape(_IN_HEADS).permute(2, 0, 3, 1, 4)
        seen = query.scaled_dot_product_attention(key, value, is_causal=True)
        x = x + seen.transpose(1, 2).reshape(x.shape) @ mix
        x = x + (x.layernorm() @ up).tanh() @ down
    return (x.layernorm() @ output).sparse_categorical_crossentropy(text[:, 1:])


def loss_in_numpy(weights: Sequence[Array], text: Array) -> float:
    letters, places, output, *layers = weights
    x, norm = letters[text[:, :-1]] + places, references.layer_norm
    for qkv, mix, up, down in zip(*[iter(layers)] * len(_LAYER)):
        query, key, value = (norm(x) @ qkv).reshape(_IN_HEADS).transpose(2, 0, 3, 1, 4)
        x = x + references.attention(query, key, value, True).swapaxes(1, 2).reshape(x.shape) @ mix
        x = x + np.tanh(norm(x) @ up) @ down
    return references.cross_entropy(norm(x) @ output, text[:, 1:])


def transformer_losses(device: str, steps: int = 4) -> list[float]:
    """Train a small two-layer transformer on `device` with Adam, and return each step's loss.

    The weights and the data are the same on every device, so the losses agree to about 1e-4. From
    the third step on, the steps are replays of a `TinyJit`.
    """
    weights = [Tensor(x, device=device) for x in first_weights()]
    optimizer = Adam(weights, lr=0.01, eps=1e-4)  # a smaller one would amplify rounding errors

    @TinyJit
    @Tensor.train()
    def step(text: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(weights, text).backward()
        optimizer.step()
        return loss

    return [float(step(Tensor(TEXT, device=device))) for _ in range(steps)]
