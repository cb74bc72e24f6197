"""The Llama family (Touvron et al., 2023): RMS norms, rotary positions, grouped heads, SwiGLU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinycore import Tensor, dtypes, nn
from tinycore_models import rotary
from tinycore_models.decoder import Decoder, KVCache, Span
from tinycore_models.settings import Settings
from tinycore_models.weights import Weights


class Config(NamedTuple):
    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    key_heads: int
    head_width: int
    inner: int
    activation: Callable[[Tensor], Tensor]
    epsilon: float
    attention_bias: bool
    mlp_bias: bool
    is_tied: bool
    frequencies: list[float]
    pairs_are_adjacent: bool = False

    @staticmethod
    def parse(settings: Settings) -> Config:
        """From the fields of config.json, with the defaults that `transformers` gives them."""
        width = settings.get("hidden_size", int, 4096)
        heads = settings.get("num_attention_heads", int, 32)
        key_heads = settings.get("num_key_value_heads", int, heads)
        if heads % key_heads:
            raise ValueError(f"{settings.source} has {heads} heads for {key_heads} key heads")
        head_width = settings.get("head_dim", int, width // heads)
        context = settings.get("max_position_embeddings", int, 2048)
        return Config(
            vocabulary=settings.get("vocab_size", int, 32000),
            context=context,
            width=width,
            layers=settings.get("num_hidden_layers", int, 32),
            heads=heads,
            key_heads=key_heads,
            head_width=head_width,
            inner=settings.get("intermediate_size", int, 11008),
            activation=settings.activation("hidden_act", "silu"),
            epsilon=settings.get("rms_norm_eps", float, 1e-6),
            attention_bias=settings.get("attention_bias", bool, False),
            mlp_bias=settings.get("mlp_bias", bool, False),
            is_tied=settings.get("tie_word_embeddings", bool, False),
            frequencies=rotary.frequencies(settings, head_width, context),
        )

    def build(self, weights: Weights) -> Llama:
        return Llama(self, weights)


class RMSNorm:
    def __init__(self, weights: Weights, name: str, config: Config) -> None:
        self.weight, self.epsilon = weights.tensor(f"{name}.weight", config.width), config.epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt() * self.weight


class Block:
    def __init__(self, weights: Weights, name: str, config: Config) -> None:
        width, inner, bias = config.width, config.inner, config.attention_bias
        wide, narrow = config.heads * config.head_width, config.key_heads * config.head_width
        self.attention_norm = RMSNorm(weights, f"{name}.input_layernorm", config)
        self.query = weights.linear(f"{name}.self_attn.q_proj", width, wide, bias)
        self.key = weights.linear(f"{name}.self_attn.k_proj", width, narrow, bias)
        self.value = weights.linear(f"{name}.self_attn.v_proj", width, narrow, bias)
        self.attention_out = weights.linear(f"{name}.self_attn.o_proj", wide, width, bias)
        self.mlp_norm = RMSNorm(weights, f"{name}.post_attention_layernorm", config)
        self.gate = weights.linear(f"{name}.mlp.gate_proj", width, inner, config.mlp_bias)
        self.up = weights.linear(f"{name}.mlp.up_proj", width, inner, config.mlp_bias)
        self.down = weights.linear(f"{name}.mlp.down_proj", inner, width, config.mlp_bias)
        self.activation = config.activation
        self.cache = KVCache(config.key_heads, config.head_width)

    def __call__(self, x: Tensor, span: Span, rotate: rotary.Rotation) -> Tensor:
        normal = self.attention_norm(x)
        queries, keys = rotate(self.query(normal)), rotate(self.key(normal))
        x = x + self.attention_out(self.cache.attend(queries, keys, self.value(normal), span))
        normal = self.mlp_norm(x)
        return x + self.down(self.activation(self.gate(normal)) * self.up(normal))


class Llama(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        self.token_table, self.head = weights.tables(
            "embed_tokens", config.vocabulary, config.width, config.is_tied
        )
        self.blocks = [Block(weights, f"layers.{n}", config) for n in range(config.layers)]
        self.final_norm = RMSNorm(weights, "norm", config)
        self.frequencies = Tensor(config.frequencies, dtype=dtypes.float32)
        self.pairs_are_adjacent = config.pairs_are_adjacent
        caches = [block.cache for block in self.blocks]
        super().__init__(config.context, config.vocabulary, caches, weights.memory)

    def shard_(self, devices: Sequence[str]) -> None:
        """By heads and inner units (arXiv:1909.08053), so that a block has two all-reduces."""
        by_outputs: list[object] = [self.token_table, self.head]
        by_inputs: list[object] = []
        for block in self.blocks:
            by_outputs += [block.query, block.key, block.value, block.gate, block.up]
            by_inputs += [block.attention_out, block.down]
            block.cache.stored = []
        axes = {id(x): 0 for x in nn.state.get_parameters(by_outputs) if x.ndim > 1}
        axes |= {id(x): 1 for x in nn.state.get_parameters(by_inputs) if x.ndim > 1}
        for tensor in nn.state.get_parameters(self):
            tensor.shard_(devices, axes.get(id(tensor))).realize()
        self.device, self.capacity = self.frequencies.device, 0

    def hidden(self, tokens: Tensor, span: Span) -> Tensor:
        positions = span.of(Tensor.arange(self.capacity, device=self.device))
        rotation = rotary.Rotation.at(positions, self.frequencies, self.pairs_are_adjacent)
        x = self.token_table.rows(tokens)
        for block in self.blocks:
            x = block(x, span, rotation)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.head(self.final_norm(x))
