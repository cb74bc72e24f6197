"""The loop that makes tokens, and their text as it arrives."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from tokenizers import Tokenizer

from tinycore_models.gpt2 import GPT2
from tinycore_models.sampling import Sampler

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def generate(
    model: GPT2,
    prompt: Sequence[int],
    max_tokens: int,
    sampler: Sampler | None = None,
    end_tokens: Container[int] = (),
) -> Iterator[int]:
    """New tokens, up to and including an end token, until the context is full."""
    choose = sampler or Sampler()
    fresh, position = prompt, 0
    for _ in range(max_tokens):
        token = choose(model(fresh, position).numpy())
        yield token
        fresh, position = [token], position + len(fresh)
        if token in end_tokens or position == model.context:
            return


class TextStream:
    """Turns byte-level tokens into text, holding back a character until all its bytes are there."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        self._given = 0

    def _text(self) -> str:
        return self._tokenizer.decode(self._pending, skip_special_tokens=False)

    def add(self, token: int) -> str:
        """The text that `token` completes."""
        self._pending.append(token)
        text = self._text()
        if not text.endswith(_INCOMPLETE):
            return self.finish()
        piece, self._given = text[self._given : -1], len(text) - 1
        return piece

    def finish(self) -> str:
        """The text that was held back."""
        piece = self._text()[self._given :]
        self._pending, self._given = [], 0
        return piece
