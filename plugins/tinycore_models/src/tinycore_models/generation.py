"""The loop that makes tokens, and their text as it arrives."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from tokenizers import Tokenizer

from tinycore_models.decoder import Decoder
from tinycore_models.sampling import Sampler

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_RESERVED = 1024  # new tokens that get room at once; a larger limit is seldom reached


def generate(
    model: Decoder,
    prompt: Sequence[int],
    max_tokens: int,
    sampler: Sampler | None = None,
    end_tokens: Container[int] = (),
) -> Iterator[int]:
    """New tokens, up to and including an end token, until the context is full."""
    choose = sampler or Sampler()
    model.reserve(len(prompt) + min(max_tokens, _RESERVED) - 1)
    fresh, position = prompt, 0
    for _ in range(max_tokens):
        token = choose(model(fresh, position).numpy())
        yield token
        fresh, position = [token], position + len(fresh)
        if token in end_tokens or position == model.context:
            return


class TextStream:
    """Turns tokens into text, holding back a character until all its bytes are there.

    SentencePiece drops the space that a text begins with. So tokens that continue a text are
    decoded behind a letter, which is then cut off.
    """

    def __init__(self, tokenizer: Tokenizer, continues: bool = True) -> None:
        self._tokenizer, self._continues = tokenizer, continues
        self._letter = tokenizer.encode("a", add_special_tokens=False).ids
        self._pending: list[int] = []
        self._given = 0

    def _text(self) -> str:
        lead = self._letter if self._continues else []
        before, text = (
            self._tokenizer.decode(x, skip_special_tokens=False)
            for x in (lead, lead + self._pending)
        )
        return text[len(before) :]

    def add(self, token: int) -> str:
        """The text that `token` completes."""
        self._pending.append(token)
        text = self._text()
        if not text.endswith(_INCOMPLETE):
            return self.finish()
        whole = max(len(text.rstrip(_INCOMPLETE)), self._given)
        piece, self._given = text[self._given : whole], whole
        return piece

    def finish(self) -> str:
        """The text that was held back."""
        piece = self._text()[self._given :]
        self._pending, self._given, self._continues = [], 0, True
        return piece
