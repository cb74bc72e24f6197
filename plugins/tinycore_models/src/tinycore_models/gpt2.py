"""GPT-2 (Radford et al., 2019), on the weights of a Hugging Face checkpoint as they are stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tinycore import Tensor, TinyJit, Variable, dtypes

CHUNK = 256
"""The most tokens in one pass. Buffers are as large as a Variable's bound, so it is kept small."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), lambda x: x.gelu()),
    "gelu": lambda x: 0.5 * x * (1 + (x * math.sqrt(0.5)).erf()),
    "relu": lambda x: x.relu(),
    **dict.fromkeys(("silu", "swish"), lambda x: x.silu()),
}


class Config(NamedTuple):
    """The fields of config.json that matter, with the defaults that `transformers` gives them."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int = 0
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @staticmethod
    def parse(settings: Mapping[str, Any]) -> Config:
        given = {key: settings[key] for key in Config._fields if settings.get(key) is not None}
        for key, value in given.items():
            kind = type(Config._field_defaults[key])
            if type(value) is not kind or (kind is int and value < 1):
                wanted = "int above 0" if kind is int else kind.__name__
                raise ValueError(f"config.json has {key} = {value!r}, which is no {wanted}")
        config = Config(**given)
        if config.n_embd % config.n_head:
            raise ValueError("config.json has an n_embd that is not a multiple of its n_head")
        if config.activation_function not in _ACTIVATIONS:
            raise ValueError(
                f"config.json has the activation {config.activation_function!r}; "
                f"supported are {', '.join(_ACTIVATIONS)}"
            )
        return config


def _weight(weights: Mapping[str, Tensor], name: str, *shape: int) -> Tensor:
    tensor = weights.get(name, weights.get(f"transformer.{name}"))
    if tensor is None:
        raise ValueError(f"the checkpoint has no tensor {name}")
    if tensor.shape != shape:
        raise ValueError(f"{name} has the shape {tensor.shape}, and config.json implies {shape}")
    if not dtypes.is_float(tensor.dtype):
        raise ValueError(f"{name} is {tensor.dtype}; quantized checkpoints are not supported")
    return tensor


class Linear:
    def __init__(self, weights: Mapping[str, Tensor], name: str, inputs: int, outputs: int) -> None:
        self.weight = _weight(weights, f"{name}.weight", inputs, outputs)
        self.bias = _weight(weights, f"{name}.bias", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class LayerNorm:
    def __init__(self, weights: Mapping[str, Tensor], name: str, config: Config) -> None:
        self.weight = _weight(weights, f"{name}.weight", config.n_embd)
        self.bias = _weight(weights, f"{name}.bias", config.n_embd)
        self.epsilon = config.layer_norm_epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return x.layernorm(eps=self.epsilon) * self.weight + self.bias


class Block:
    def __init__(self, weights: Mapping[str, Tensor], layer: int, config: Config) -> None:
        name, width, inner = f"h.{layer}", config.n_embd, config.n_inner or 4 * config.n_embd
        self.heads, self.head_width = config.n_head, width // config.n_head
        self.attention_norm = LayerNorm(weights, f"{name}.ln_1", config)
        self.attention_in = Linear(weights, f"{name}.attn.c_attn", width, 3 * width)
        self.attention_out = Linear(weights, f"{name}.attn.c_proj", width, width)
        self.mlp_norm = LayerNorm(weights, f"{name}.ln_2", config)
        self.mlp_in = Linear(weights, f"{name}.mlp.c_fc", width, inner)
        self.mlp_out = Linear(weights, f"{name}.mlp.c_proj", inner, width)
        self.activation = _ACTIVATIONS[config.activation_function]
        # Attention itself divides by the root of the head's width.
        self.query_scale = 1.0 if config.scale_attn_weights else math.sqrt(self.head_width)
        self.query_scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        # Keys and values. No position is read before it is written.
        self.cache = Tensor.empty(2, self.heads, config.n_positions, self.head_width)

    def attend(self, x: Tensor, start: Any, visible: Tensor | None) -> Tensor:
        count = x.shape[0]
        parts = self.attention_in(x).reshape(count, 3, self.heads, self.head_width)
        parts = parts.permute(1, 2, 0, 3)
        self.cache.shrink((None, None, (start, start + count), None)).assign(parts[1:])
        seen = self.cache.shrink((None, None, (0, start + count), None))
        queries = parts[0] if self.query_scale == 1 else parts[0] * self.query_scale
        mixed = queries.scaled_dot_product_attention(seen[0], seen[1], attn_mask=visible)
        return self.attention_out(mixed.transpose(0, 1).reshape(x.shape))

    def __call__(self, x: Tensor, start: Any, visible: Tensor | None) -> Tensor:
        x = x + self.attend(self.attention_norm(x), start, visible)
        return x + self.mlp_out(self.activation(self.mlp_in(self.mlp_norm(x))))


class GPT2:
    """Holds one sequence. Activations are float32, whatever the weights' type."""

    def __init__(self, config: Config, weights: Mapping[str, Tensor]) -> None:
        self.context, self.vocabulary = config.n_positions, config.vocab_size
        self.token_table = _weight(weights, "wte.weight", self.vocabulary, config.n_embd)
        self.position_table = _weight(weights, "wpe.weight", self.context, config.n_embd)
        self.blocks = [Block(weights, layer, config) for layer in range(config.n_layer)]
        self.final_norm = LayerNorm(weights, "ln_f", config)
        head = "wte.weight" if config.tie_word_embeddings else "lm_head.weight"
        self.head = _weight(weights, head, self.vocabulary, config.n_embd)
        self.chunk = min(CHUNK, self.context)
        self._start = Variable("start", 0, self.context - 1)
        self._count = Variable("count", 1, self.chunk)
        self._prefill, self._decode = TinyJit(self._forward), TinyJit(self._forward)

    def _forward(self, tokens: Tensor, start: Any, count: Any = 1) -> Tensor:
        x = self.token_table[tokens.shrink(((0, count),))].float()
        x = x + self.position_table.shrink(((start, start + count), None)).float()
        visible = None
        if tokens.shape != (1,):
            positions = Tensor.arange(self.context)
            own = positions.shrink(((start, start + count),)).unsqueeze(1)
            visible = positions.shrink(((0, start + count),)) <= own
        for block in self.blocks:
            x = block(x, start, visible)
        last = x.shrink(((count - 1, count), None))
        return (self.final_norm(last) @ self.head.T)[0].float().realize()

    def __call__(self, tokens: Sequence[int], start: int) -> Tensor:
        """The logits of what follows `tokens`, which follow the first `start` tokens seen."""
        if not tokens or not 0 <= start <= self.context - len(tokens):
            raise ValueError(
                f"cannot put {len(tokens)} tokens at {start} in a context of {self.context}"
            )
        if unknown := [token for token in tokens if not 0 <= token < self.vocabulary]:
            raise ValueError(f"the token {unknown[0]} is not among the model's {self.vocabulary}")
        if len(tokens) == 1:
            return self._decode(Tensor(list(tokens)), self._start.bind(start))
        for offset in range(0, len(tokens), self.chunk):
            part = list(tokens[offset : offset + self.chunk])
            padded = Tensor(part + [0] * (self.chunk - len(part)))
            where = self._start.bind(start + offset), self._count.bind(len(part))
            logits = self._prefill(padded, *where)
        return logits
