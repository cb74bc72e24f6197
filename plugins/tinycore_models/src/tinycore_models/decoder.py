"""What the language models share: the KV cache, causal attention over it, prefill and decode."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tinycore import Device, Tensor, TinyJit, Variable

CHUNK = 256
"""The most tokens in one pass. Buffers are as large as a Variable's bound, so it is kept small."""
FIRST_CAPACITY = 512
"""The positions in a new KV cache. It doubles from there, so few sizes are ever compiled for."""


class Span(NamedTuple):
    """The positions of one pass, and which positions each may attend to."""

    start: Any
    length: Any
    visible: Tensor | None

    def of(self, table: Tensor) -> Tensor:
        """The rows of a table of positions."""
        return table.shrink(((self.start, self.start + self.length), *[None] * (table.ndim - 1)))


class KVCache:
    """The keys and values of one layer. No position is read before it is written."""

    def __init__(self, heads: int, width: int) -> None:
        self.heads, self.width = heads, width
        self.stored: list[Tensor] = []

    def grow(self, capacity: int, device: Any) -> None:
        larger = [Tensor.empty(self.heads, capacity, self.width, device=device) for _ in range(2)]
        if isinstance(device, tuple):
            larger = [x.shard(device, 0) for x in larger]
        for new, old in zip(larger, self.stored):
            new[:, : old.shape[1]].assign(old)
            new.realize()
        self.stored = larger

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, span: Span) -> Tensor:
        """Stores the keys and values, and attends. Each has a row a position, head after head."""
        end, seen = span.start + span.length, []
        for stored, new in zip(self.stored, (keys, values)):
            by_head = new.reshape(span.length, self.heads, self.width).transpose(0, 1)
            stored.shrink((None, (span.start, end), None)).assign(by_head)
            seen.append(stored.shrink((None, (0, end), None)).unsqueeze(1))
        # The query heads that share a key head are an axis that the keys are broadcast along.
        group = queries.shape[1] // (self.heads * self.width)
        grouped = queries.reshape(span.length, self.heads, group, self.width).permute(1, 2, 0, 3)
        mixed = grouped.scaled_dot_product_attention(seen[0], seen[1], attn_mask=span.visible)
        return mixed.permute(2, 0, 1, 3).reshape(queries.shape)


class Decoder(ABC):
    """Holds one sequence. Activations are float32, whatever the weights' type."""

    def __init__(
        self, context: int, vocabulary: int, caches: Sequence[KVCache], memory: object
    ) -> None:
        self._memory = memory  # that the weights lie in
        self.context, self.vocabulary, self._caches = context, vocabulary, caches
        self.chunk, self.capacity = min(CHUNK, context), 0
        self.device: Any = Device.DEFAULT
        self._length = Variable("length", 1, self.chunk)

    @abstractmethod
    def hidden(self, tokens: Tensor, span: Span) -> Tensor:
        """The last block's output, a row a token."""

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor:
        """The logits of each row of `hidden`."""

    def _counting(self, stop: int) -> Tensor:
        """A benchmark runs this class on tinygrad, whose `arange` takes no device."""
        if self.device == Device.DEFAULT:
            return Tensor.arange(stop)
        return Tensor.arange(stop, device=self.device)

    def shard_(self, devices: Sequence[str]) -> None:
        """Divide the weights and the cache among `devices`. The sequence starts anew."""
        raise ValueError("only the Llama family runs on several devices")

    def reserve(self, positions: int) -> None:
        """Make room for so many positions, or for the whole context if that is less."""
        if min(positions, self.context) <= self.capacity:
            return
        capacity = max(FIRST_CAPACITY, self.chunk)
        while capacity < positions:
            capacity *= 2
        capacity = min(capacity, self.context)
        # Captures hold the old caches, so they go first.
        self._prefill, self._decode = TinyJit(self._next_logits), TinyJit(self._next_logits)
        self._score = TinyJit(self._loss)
        for cache in self._caches:
            cache.grow(capacity, self.device)
        self.capacity, self._start = capacity, Variable("start", 0, capacity - 1)

    def _forward(self, tokens: Tensor, start: Any, length: Any) -> Tensor:
        span = Span(start, length, None)
        if tokens.shape != (1,):
            positions = self._counting(self.capacity)
            visible = positions.shrink(((0, start + length),)) <= span.of(positions).unsqueeze(1)
            span = span._replace(visible=visible)
        return self.hidden(tokens.shrink(((0, length),)), span)

    def _next_logits(self, tokens: Tensor, start: Any, length: Any = 1) -> Tensor:
        last = self._forward(tokens, start, length).shrink(((length - 1, length), None))
        return self.logits(last)[0].float().realize()

    def _loss(self, tokens: Tensor, start: Any, length: Any, targets: Tensor) -> Tensor:
        logits = self.logits(self._forward(tokens, start, length))
        every = self._counting(self.vocabulary)
        is_target = targets.shrink(((0, length),)).unsqueeze(1) == every
        return (logits.logsumexp(1) - is_target.where(logits, 0).sum(1)).sum().realize()

    def _admit(self, tokens: Sequence[int], start: int) -> None:
        if not tokens or not 0 <= start <= self.context - len(tokens):
            raise ValueError(
                f"cannot put {len(tokens)} tokens at {start} in a context of {self.context}"
            )
        if unknown := [token for token in tokens if not 0 <= token < self.vocabulary]:
            raise ValueError(f"the token {unknown[0]} is not among the model's {self.vocabulary}")
        self.reserve(start + len(tokens))

    def _chunks(self, tokens: Sequence[int], start: int) -> Iterator[tuple[Tensor, Any, Any]]:
        for offset in range(0, len(tokens), self.chunk):
            part = list(tokens[offset : offset + self.chunk])
            padded = Tensor(part + [0] * (self.chunk - len(part)), self.device)
            yield padded, self._start.bind(start + offset), self._length.bind(len(part))

    def __call__(self, tokens: Sequence[int], start: int) -> Tensor:
        """The logits of what follows `tokens`, which follow the first `start` tokens seen."""
        self._admit(tokens, start)
        if len(tokens) == 1:
            return self._decode(Tensor(list(tokens), self.device), self._start.bind(start))
        for chunk in self._chunks(tokens, start):
            logits = self._prefill(*chunk)
        return logits

    def loss(self, tokens: Sequence[int]) -> float:
        """The summed negative log-likelihood of all but the first token of a new sequence."""
        self._admit(tokens, 0)
        pairs = zip(self._chunks(tokens[:-1], 0), self._chunks(tokens[1:], 0))
        return sum(float(self._score(*chunk, targets[0]).item()) for chunk, targets in pairs)
