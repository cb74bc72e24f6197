"""Layers that are a matrix: dense, embedding, and the LSTM cell."""

from __future__ import annotations

import math

from tinycore.tensor.tensor import Tensor


def uniform_for(fan_in: int, *shape: int) -> Tensor:
    """The initial weights of a layer in which each output sums `fan_in` inputs."""
    bound = 1 / math.sqrt(max(fan_in, 1))
    return Tensor.uniform(*shape, low=-bound, high=bound)


class Linear:
    """`x @ weight.T + bias` over the last axis."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = uniform_for(in_features, out_features, in_features)
        self.bias = uniform_for(in_features, out_features) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight.transpose(), self.bias)


class Embedding:
    """Looks up a row of `weight` for each integer. An id that has no row gives zeros."""

    def __init__(self, vocab_size: int, embed_size: int) -> None:
        self.weight = Tensor.glorot_uniform(vocab_size, embed_size)

    def __call__(self, idx: Tensor) -> Tensor:
        if idx.dtype.kind not in "iu":
            raise TypeError(f"an Embedding takes integer ids, not {idx.dtype}")
        # Indexing would count a negative id from the end, and so train the last row on padding.
        rows = self.weight.shape[0]
        return self.weight[
            (idx < 0).where(rows, idx.cast("int64")) if idx.dtype.kind == "i" else idx
        ]


class LSTMCell:
    """One step of a long short-term memory. Its gates are input, forget, cell and output."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.weight_ih = uniform_for(hidden_size, 4 * hidden_size, input_size)
        self.weight_hh = uniform_for(hidden_size, 4 * hidden_size, hidden_size)
        self.bias_ih = Tensor.zeros(4 * hidden_size) if bias else None
        self.bias_hh = Tensor.zeros(4 * hidden_size) if bias else None

    def __call__(self, x: Tensor, hc: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The next hidden and cell states. They start from zeros."""
        if hc is None:
            shape = (*x.shape[:-1], self.weight_hh.shape[1])
            hc = (Tensor.zeros(*shape, dtype=x.dtype, device=x.device),) * 2
        hidden, cell = hc
        gates = x.linear(self.weight_ih.T, self.bias_ih) + hidden.linear(
            self.weight_hh.T, self.bias_hh
        )
        admit, keep, candidate, show = gates.chunk(4, dim=-1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        return show.sigmoid() * cell.tanh(), cell
