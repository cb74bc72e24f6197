"""A decode step of GPT-2 small with random weights, in both libraries."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from tinycore import Tensor, TinyJit, Variable
from tinygrad_nv.report.speed import Bench, Race

_HEAD_WIDTH = 64


def _weights(bench: Bench, layers: int, width: int, words: int, context: int) -> list[Any]:
    """Ours and PyTorch's, by name. The caches start full, as after a prompt."""
    shapes: dict[object, tuple[int, ...]] = {"words": (words, width), "places": (context, width)}
    linear = {"in": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    for layer in range(layers):
        for name, (inputs, outputs) in linear.items():
            shapes[layer, name] = inputs * width, outputs * width
            shapes[layer, name, "bias"] = (outputs * width,)
        for name in ("keys", "values"):
            shapes[layer, name] = width // _HEAD_WIDTH, context, _HEAD_WIDTH
    norms = ["last", *itertools.product(range(layers), ("first", "second"))]
    pairs = {name: bench.random(*shape, scale=0.04) for name, shape in shapes.items()}
    pairs |= {(name, part): bench.random(width) for name in norms for part in ("gain", "bias")}
    return [{name: pair[side] for name, pair in pairs.items()} for side in (0, 1)]


def _our_step(weights: dict[Any, Tensor], layers: int, token: Tensor, place: Any) -> Tensor:
    def norm(x: Tensor, name: object) -> Tensor:
        return x.layernorm() * weights[name, "gain"] + weights[name, "bias"]

    def linear(x: Tensor, *name: object) -> Tensor:
        return x @ weights[name] + weights[(*name, "bias")]

    x = weights["words"][token] + weights["places"].shrink(((place, place + 1), None))
    for layer in range(layers):
        parts = linear(norm(x, (layer, "first")), layer, "in").contiguous()
        query, *new = parts.reshape(3, -1, 1, _HEAD_WIDTH).chunk(3)
        seen = []
        for cache, row in zip((weights[layer, "keys"], weights[layer, "values"]), new):
            cache.shrink((None, (place, place + 1), None)).assign(row[0])
            seen.append(cache.shrink((None, (0, place + 1), None)))
        mixed = query[0].scaled_dot_product_attention(seen[0], seen[1])
        x = x + linear(mixed.reshape(1, -1), layer, "out")
        x = x + linear(linear(norm(x, (layer, "second")), layer, "up").gelu(), layer, "down")
    return (norm(x, "last") @ weights["words"].T)[0]


def _their_step(torch: Any, weights: dict[Any, Any], layers: int, token: Any, place: int) -> Any:
    functions = torch.nn.functional

    def norm(x: Any, name: object) -> Any:
        return functions.layer_norm(x, x.shape[1:], weights[name, "gain"], weights[name, "bias"])

    def linear(x: Any, *name: object) -> Any:
        return torch.addmm(weights[(*name, "bias")], x, weights[name])

    x = weights["words"][token] + weights["places"][place]
    for layer in range(layers):
        query, *new = linear(norm(x, (layer, "first")), layer, "in").view(3, -1, 1, _HEAD_WIDTH)
        seen = []
        for cache, row in zip((weights[layer, "keys"], weights[layer, "values"]), new):
            cache[:, place : place + 1] = row
            seen.append(cache[None, :, : place + 1])
        mixed = functions.scaled_dot_product_attention(query[None], *seen)
        x = x + linear(mixed.reshape(1, -1), layer, "out")
        hidden = linear(norm(x, (layer, "second")), layer, "up")
        x = x + linear(functions.gelu(hidden, approximate="tanh"), layer, "down")
    return (norm(x, "last") @ weights["words"].T)[0]


def _generator(
    step: Callable[[Any, int], tuple[Any, Any]], token: Any, places: range, waits: bool
) -> Callable[[], Any]:
    """Each call feeds the token that the last one chose, and returns the logits."""
    cycle = itertools.cycle(places)

    def advance() -> Any:
        nonlocal token
        logits, token = step(token, next(cycle))
        if waits:
            token.item()
        return logits

    return advance


def decode_step(waits: bool, bench: Bench) -> Race:
    """If it `waits`, the host reads each token before it starts the next step, as in a chat."""
    layers, width, words, context = (1, 128, 300, 32) if bench.quick else (12, 768, 50257, 1024)
    ours, theirs = _weights(bench, layers, width, words, context)
    variable, places = Variable("place", 0, context - 1), range(context // 8, context // 4)

    @TinyJit
    def jitted(token: Tensor, place: Any) -> tuple[Tensor, Tensor]:
        logits = _our_step(ours, layers, token, place).contiguous()
        return logits, logits.argmax(0, keepdim=True).realize(logits)

    def our_step(token: Tensor, place: int) -> tuple[Tensor, Tensor]:
        return jitted(token, variable.bind(place))

    def their_step(token: Any, place: int) -> tuple[Any, Any]:
        logits = _their_step(bench.torch, theirs, layers, token, place)
        return logits, logits.argmax(0, keepdim=True)

    their_token = bench.torch and bench.torch.tensor([0], device=theirs["words"].device)
    return Race(
        _generator(our_step, Tensor([0]), places, waits),
        _generator(their_step, their_token, places, waits),
        f"float32, places {places[0]}-{places[-1]}",
        tolerance=1e-3,
        target="latency" * waits,
    )
