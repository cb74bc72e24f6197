"""GPT-2 (Radford et al., 2019)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tinycore import Tensor
from tinycore_models.decoder import Decoder, KVCache, Span
from tinycore_models.settings import Settings
from tinycore_models.weights import Weights


class Config(NamedTuple):
    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    inner: int
    activation: Callable[[Tensor], Tensor]
    epsilon: float
    scales_by_width: bool
    scales_by_layer: bool
    is_tied: bool

    @staticmethod
    def parse(settings: Settings) -> Config:
        """From the fields of config.json, with the defaults that `transformers` gives them."""
        width, heads = settings.get("n_embd", int, 768), settings.get("n_head", int, 12)
        if width % heads:
            raise ValueError(f"{settings.source} has a width of {width} for {heads} heads")
        return Config(
            vocabulary=settings.get("vocab_size", int, 50257),
            context=settings.get("n_positions", int, 1024),
            width=width,
            layers=settings.get("n_layer", int, 12),
            heads=heads,
            inner=settings.get("n_inner", int, 4 * width),
            activation=settings.activation("activation_function", "gelu_new"),
            epsilon=settings.get("layer_norm_epsilon", float, 1e-5),
            scales_by_width=settings.get("scale_attn_weights", bool, True),
            scales_by_layer=settings.get("scale_attn_by_inverse_layer_idx", bool, False),
            is_tied=settings.get("tie_word_embeddings", bool, True),
        )

    def build(self, weights: Weights) -> GPT2:
        return GPT2(self, weights)


class LayerNorm:
    def __init__(self, weights: Weights, name: str, config: Config) -> None:
        self.weight = weights.tensor(f"{name}.weight", config.width)
        self.bias = weights.tensor(f"{name}.bias", config.width)
        self.epsilon = config.epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return x.layernorm(eps=self.epsilon) * self.weight + self.bias


class Block:
    def __init__(self, weights: Weights, layer: int, config: Config) -> None:
        name, width, inner = f"h.{layer}", config.width, config.inner
        form = {"bias": True, "transposed": True}
        self.attention_norm = LayerNorm(weights, f"{name}.ln_1", config)
        self.attention_in = weights.linear(f"{name}.attn.c_attn", width, 3 * width, **form)
        self.attention_out = weights.linear(f"{name}.attn.c_proj", width, width, **form)
        self.mlp_norm = LayerNorm(weights, f"{name}.ln_2", config)
        self.mlp_in = weights.linear(f"{name}.mlp.c_fc", width, inner, **form)
        self.mlp_out = weights.linear(f"{name}.mlp.c_proj", inner, width, **form)
        self.activation = config.activation
        self.cache = KVCache(config.heads, width // config.heads)
        # Attention itself divides by the root of the head's width.
        self.query_scale = 1.0 if config.scales_by_width else math.sqrt(self.cache.width)
        self.query_scale /= layer + 1 if config.scales_by_layer else 1

    def __call__(self, x: Tensor, span: Span) -> Tensor:
        queries, keys, values = self.attention_in(self.attention_norm(x)).contiguous().chunk(3, 1)
        if self.query_scale != 1:
            queries = queries * self.query_scale
        x = x + self.attention_out(self.cache.attend(queries, keys, values, span))
        return x + self.mlp_out(self.activation(self.mlp_in(self.mlp_norm(x))))


class GPT2(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        self.token_table, self.head = weights.tables(
            "wte", config.vocabulary, config.width, config.is_tied
        )
        self.position_table = weights.tensor("wpe.weight", config.context, config.width)
        self.blocks = [Block(weights, layer, config) for layer in range(config.layers)]
        self.final_norm = LayerNorm(weights, "ln_f", config)
        caches = [block.cache for block in self.blocks]
        super().__init__(config.context, config.vocabulary, caches, weights.memory)

    def hidden(self, tokens: Tensor, span: Span) -> Tensor:
        x = self.token_table.rows(tokens) + span.of(self.position_table).float()
        for block in self.blocks:
            x = block(x, span)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.head(self.final_norm(x))
