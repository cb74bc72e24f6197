"""Flash attention: one pass over the keys, which rescales its sums whenever the maximum grows."""

import math

from tinycore import Tensor
from tinycore.kernels import Ops, alu
from tinycore_tiles import Global, Program, kernel


@kernel
def attention_kernel(
    t: Program, out: Global, q: Global, k: Global, v: Global, causal: bool
) -> None:
    (heads, queries, width), length = q.shape, k.shape[1]
    rows, chunk, _ = t.block(queries, min(length, 128), width)
    step = math.lcm(t.unit.columns, t.unit.depth)
    padded = -(-width // step) * step  # a tensor reads as zeros past its end
    head, block = t.grid(heads, -(-queries // rows))
    top = block * rows

    query = t.shared(rows, padded, q.dtype).load(q[head], top)
    key, value = t.shared(chunk, padded, k.dtype), t.shared(chunk, padded, v.dtype)
    largest, total = t.vector(rows, -math.inf), t.vector(rows)
    result = t.registers(rows, padded)

    seen = alu(Ops.MIN, top + rows, length) if causal else length
    for number in t.loop((seen + chunk - 1) // chunk):
        first = number * chunk
        key.load(k[head], first)
        value.load(v[head], first)
        scores = t.registers(rows, chunk).mma(query, key.T) * width**-0.5
        scores = scores.keep(lambda i, j: first + j < length, -math.inf)  # noqa: B023
        if causal:
            scores = scores.keep(lambda i, j: first + j <= top + i, -math.inf)  # noqa: B023
        larger = largest.maximum(scores.row_max())
        weights, shrink = (scores - larger).exp(), (largest - larger).exp()
        largest.set(larger)
        total.set(total * shrink + weights.row_sum())
        result.set(result * shrink).mma(weights.cast(v.dtype), value)
    (result / total).store(out[head], top)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """Of (heads, length, width) tensors."""
    if q.ndim != 3 or k.shape != v.shape or q.shape[::2] != k.shape[::2]:
        raise ValueError(f"the query {q.shape}, key {k.shape} and value {v.shape} do not fit")
    return attention_kernel(
        Tensor.empty(*q.shape, dtype=q.dtype, device=q.device), q, k, v, causal=causal
    )
