"""Matrix products, and what is built from them: linear layers, einsum and attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from tinycore.ir.dtype import DType, dtypes
from tinycore.ir.ops import Ops
from tinycore.ir.shape import Shape, expand, iota, permute, reduce, reshape, shape_of
from tinycore.ir.uop import UOp, alu
from tinycore.tensor.arguments import DTypeError, ShapeError, broadcast_shapes, broadcast_to
from tinycore.tensor.assembly import Assembly
from tinycore.tensor.einsum import einsum
from tinycore.tensor.elementwise import Operand
from tinycore.tensor.host import DTypeLike, to_dtype
from tinycore.tensor.layout import repeated
from tinycore.tensor.promotion import common_type, float_type, result_type, sum_type, working_type
from tinycore.tensor.reductions import softmax


def product_types(given: DType, wanted: DTypeLike | None) -> tuple[DType, DType]:
    """The type to multiply and add operands of `given` in, and the type of the result."""
    result = given if wanted is None else to_dtype(wanted)
    return working_type(common_type(given, result)), result


def _transposed(node: UOp) -> UOp:
    rank = len(shape_of(node))
    return permute(node, [*range(rank - 2), rank - 1, rank - 2])


def _batch_shape(a: Shape, b: Shape) -> Shape:
    try:
        if a and b and a[-1] == b[-min(len(b), 2)]:
            return broadcast_shapes(a[:-2], b[:-2])
    except ShapeError:
        pass
    raise ShapeError(f"the shapes {a} and {b} cannot be multiplied as matrices")


def _matmul(a: UOp, b: UOp) -> UOp:
    left, right = shape_of(a), shape_of(b)
    batch = _batch_shape(left, right)
    rows, columns, inner = left[-2:-1], right[-1:] if len(right) > 1 else (), left[-1]
    a = reshape(a, (*left[:-1], *[1] * len(columns), inner))
    b = reshape(_transposed(b) if columns else b, (*right[:-2], *[1] * len(rows), *columns, inner))
    shape = (*batch, *rows, *columns, inner)
    total = reduce(expand(a, shape) * expand(b, shape), Ops.ADD, [len(shape) - 1])
    return reshape(total, shape[:-1])


def _combined(op: Ops, a: UOp, b: UOp) -> UOp:
    shape = broadcast_shapes(shape_of(a), shape_of(b))
    return alu(op, expand(a, shape), expand(b, shape))


def _shared_heads(node: UOp, query: Shape) -> UOp:
    """Keys or values with each head repeated for the query heads of its group."""
    shape = shape_of(node)
    heads, wanted = (sizes[-3] if len(sizes) > 2 else None for sizes in (shape, query))
    if not (isinstance(heads, int) and isinstance(wanted, int) and heads and wanted % heads == 0):
        raise ShapeError(f"the heads of the shape {shape} do not divide those of the query {query}")
    return repeated(node, len(shape) - 3, wanted // heads, interleave=True)


class Linear(Assembly):
    __slots__ = ()

    if TYPE_CHECKING:

        def dropout(self, p: float = 0.5) -> Self: ...

    def dot(self, w: Operand, dtype: DTypeLike | None = None) -> Self:
        """The matrix product, by NumPy's `matmul` rules. It adds up in `dtype` if one is given."""
        other = self._tensor(w)
        working, result = product_types(common_type(self._dtype, other._dtype), dtype)
        node = _matmul(self.uop.cast(working), other.uop.cast(working))
        return self._derive(node.cast(result), other)

    def matmul(self, x: Operand, reverse: bool = False, dtype: DTypeLike | None = None) -> Self:
        """`self @ x`, or `x @ self` with `reverse`. See `dot`."""
        return self._tensor(x).dot(self, dtype) if reverse else self.dot(x, dtype)

    def __matmul__(self, x: Operand) -> Self:
        return self.dot(x)

    def __rmatmul__(self, x: Operand) -> Self:
        return self.matmul(x, reverse=True)

    def __imatmul__(self, x: Operand) -> Self:
        return self._update(self.dot(x))

    def linear(
        self, weight: Self, bias: Self | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """`self @ weight + bias`, all cast to `dtype` first. A vector `weight` scales instead."""
        tensors = [self, weight] if bias is None else [self, weight, bias]
        result = result_type(tensors) if dtype is None else to_dtype(dtype)
        x, w, *rest = [tensor.uop.cast(result).cast(working_type(result)) for tensor in tensors]
        node = _combined(Ops.MUL, x, w) if weight.ndim == 1 else _matmul(x, w)
        node = _combined(Ops.ADD, node, rest[0]) if rest else node
        return self._derive(node.cast(result), *tensors)

    def sequential(self, ll: Iterable[Callable[[Any], Any]]) -> Any:
        """The result of passing this tensor through each function in turn."""
        result = self
        for function in ll:
            result = function(result)
        return result

    @classmethod
    def einsum(
        cls, formula: str, *operands: Self | Sequence[Self], dtype: DTypeLike | None = None
    ) -> Self:
        """The sum of products that `formula` spells, as in `Tensor.einsum("ij,jk->ik", a, b)`."""
        tensors = cls._listed(*operands)
        given = result_type(tensors)
        working, result = product_types(given, dtype or sum_type(given))
        node = einsum(formula, [tensor.uop.cast(working) for tensor in tensors])
        return tensors[0]._derive(node.cast(result), *tensors)

    def scaled_dot_product_attention(
        self,
        key: Self,
        value: Self,
        attn_mask: Self | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        enable_gqa: bool = False,
    ) -> Self:
        """`softmax(self @ key.T / sqrt(width) + mask) @ value`, over the last two axes.

        A bool mask is true where attention is allowed, and a row with none gives zeros. With
        `is_causal` row `i` sees the keys up to `i`. With `enable_gqa`, `key` and `value` may have
        fewer heads, on the third axis from the end.
        """
        shapes = self._shape, key._shape, value._shape
        if (
            min(map(len, shapes)) < 2
            or shapes[0][-1] != shapes[1][-1]
            or shapes[1][-2] != shapes[2][-2]
        ):
            raise ShapeError(
                f"the query {shapes[0]}, key {shapes[1]} and value {shapes[2]} do not fit together"
            )
        if is_causal and attn_mask is not None:
            raise ShapeError("give attn_mask or is_causal, not both")
        dtype = float_type(result_type([self, key, value]))
        working, width = working_type(dtype), self._shape[-1]
        queries, keys, values = (tensor.uop.cast(working) for tensor in (self, key, value))
        if enable_gqa:
            keys, values = _shared_heads(keys, self._shape), _shared_heads(values, self._shape)
        scores = _matmul(queries, _transposed(keys))
        if isinstance(width, UOp):
            scores /= alu(Ops.SQRT, width.cast(working))
        else:
            scores *= max(width, 1) ** -0.5
        shape, masks = shape_of(scores), [] if attn_mask is None else [attn_mask]
        last = len(shape) - 1
        if is_causal:
            scores = (iota(shape, last) <= iota(shape, last - 1)).where(scores, -math.inf)
        elif attn_mask is not None:
            if dtypes.is_int(attn_mask._dtype):
                raise DTypeError(f"attn_mask is of bools or floats, not {attn_mask._dtype}")
            mask = broadcast_to(attn_mask.uop, shape)
            is_bool = mask.dtype is dtypes.bool
            scores = mask.where(scores, -math.inf) if is_bool else scores + mask.cast(working)
        weights = softmax(scores, [last], zero_if_masked=bool(masks))
        if dropout_p:
            dropped = self._derive(weights, key, *masks).dropout(dropout_p)
            weights = dropped.uop
        # Rounded as PyTorch's fused attention rounds them, which also lets tensor cores take them.
        weights = weights.cast(dtype).cast(working) if dtype.bits == 16 else weights
        if dropout_p:
            return dropped._derive(_matmul(weights, values).cast(dtype), value)
        return self._derive(_matmul(weights, values).cast(dtype), key, value, *masks)

    def newton_schulz(self, steps: int, params: Sequence[float], eps: float = 1e-07) -> Self:
        """Nearly orthogonal matrices, by `steps` rounds of an odd polynomial.

        `params` are the coefficients of `X`, `X X' X`, and so on. `X` starts with the norm 1.
        """
        if self.ndim < 2 or not params:
            raise ShapeError(
                f"newton_schulz needs matrices and coefficients, not {self._shape} and {params}"
            )
        rows, columns = self._shape[-2:]
        if isinstance(rows, int) and isinstance(columns, int) and rows > columns:
            return (
                self.transpose(-2, -1).newton_schulz(steps, params, eps).transpose(-2, -1).clone()
            )
        x = self / (self.square().sum((-2, -1), keepdim=True).sqrt() + eps)
        for _ in range(steps):
            gram = x @ x.transpose(-2, -1)
            higher = None
            for coefficient in reversed(params[1:]):
                higher = (
                    gram * coefficient if higher is None else gram * coefficient + gram @ higher
                )
            x = x * params[0] if higher is None else x * params[0] + higher @ x
        return x
