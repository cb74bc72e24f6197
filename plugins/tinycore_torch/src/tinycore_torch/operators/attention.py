"""Fused attention for the CPU, and its gradient. Tensors are (batch, head, row, width)."""

from __future__ import annotations

import math

from tinycore import Tensor
from tinycore_torch.memory import DEVICE
from tinycore_torch.operators.table import Operands, lowers, sizes


def _causal(query: Tensor, key: Tensor) -> Tensor:
    return Tensor.ones(query.shape[2], key.shape[2], dtype="bool", device=DEVICE).tril()


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    sharing = sizes(query)[1] // sizes(x)[1]
    return x.repeat_interleave(sharing, 1) if sharing > 1 else x


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = query @ _for_each_head(key, query).transpose(2, 3) * scale
    scores = scores if mask is None else scores + mask
    return _causal(query, key).where(scores, -math.inf) if causal else scores


@lowers("_scaled_dot_product_flash_attention_for_cpu", Operands.WIDENED)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The result, and for the backward pass the logarithm of each row's total weight."""
    if dropout_p:
        raise NotImplementedError("dropout")
    usual = sizes(query)[-1] ** -0.5
    scale = usual if scale is None else scale
    totals = _scores(query, key, attn_mask, is_causal, scale).logsumexp(-1)
    if is_causal and attn_mask is not None:
        attn_mask, is_causal = _causal(query, key).where(attn_mask, -math.inf), False
    if not math.isclose(scale, usual, rel_tol=1e-15):
        query = query * (scale / usual)
    result = query.scaled_dot_product_attention(
        key, value, attn_mask, is_causal=is_causal, enable_gqa=key.shape[1] != query.shape[1]
    )
    return result, (totals == -math.inf).where(0, totals)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward", Operands.WIDENED)
def attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    totals: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    scale = sizes(query)[-1] ** -0.5 if scale is None else scale
    weights = (_scores(query, key, attn_mask, is_causal, scale) - totals.unsqueeze(-1)).exp()
    of_weights = gradient @ _for_each_head(value, query).transpose(2, 3)
    of_scores = weights * (of_weights - (gradient * result).sum(-1, keepdim=True)) * scale
    of_key, of_value = of_scores.transpose(2, 3) @ query, weights.transpose(2, 3) @ gradient
    of_key, of_value = (x.unflatten(1, (sizes(key)[1], -1)).sum(2) for x in (of_key, of_value))
    return of_scores @ _for_each_head(key, query), of_key, of_value
