"""Chooses a token from logits, on the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


class Sampler:
    """Greedy at temperature 0. `top_p` keeps the fewest likeliest tokens that add up to it."""

    def __init__(self, temperature: float = 0, top_p: float = 1, seed: int | None = None) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"the temperature must be 0 or more, not {temperature}")
        if not 0 < top_p <= 1:
            raise ValueError(f"top-p must be above 0 and at most 1, not {top_p}")
        if seed is not None and seed < 0:
            raise ValueError(f"the seed must be 0 or more, not {seed}")
        self.temperature, self.top_p = temperature, top_p
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: np.ndarray[Any, Any]) -> int:
        best = int(logits.argmax())  # a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise ValueError(
                f"the model gave a logit of {logits[best]}; its weights may be damaged"
            )
        if self._random is None:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self.temperature)
        tokens = np.arange(len(weights))
        if self.top_p < 1:
            # All the tokens below this floor together weigh less than what is cut, so skip
            # sorting them.
            total = weights.sum()
            tokens = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
            tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
            tokens = tokens[: np.searchsorted(weights[tokens].cumsum(), self.top_p * total) + 1]
        return int(self._random.choice(tokens, p=weights[tokens] / weights[tokens].sum()))
