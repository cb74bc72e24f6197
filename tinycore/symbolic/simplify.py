"""The simplifier. No rule changes a NaN, an infinity, a signed zero, a rounding or an integer."""

from __future__ import annotations

import math

import numpy as np

from tinycore.ir.dtype import DType, dtypes, index
from tinycore.ir.graph import substitute, toposort
from tinycore.ir.loops import NOTHING, close_like, group, kind_of
from tinycore.ir.numbers import numpy_type
from tinycore.ir.ops import COMPARISONS, ELEMENTWISE, LAUNCH_KINDS, Ops
from tinycore.ir.pattern import PatternMatcher, UPat
from tinycore.ir.rewrite import graph_rewrite
from tinycore.ir.semantics import apply, identity
from tinycore.ir.uop import FALSE, TRUE, UOp, const
from tinycore.symbolic.affine import combine, multiply
from tinycore.symbolic.bounds import bounds
from tinycore.symbolic.divmod import divide, recombine
from tinycore.symbolic.masks import as_limit, clauses, conjoin, less_than, narrowed

rules = PatternMatcher()
_EXACT = (*dtypes.ints, dtypes.bool, index)
_x, _a, _b = UPat.var("x"), UPat.var("a"), UPat.var("b")


def simplify(node: UOp) -> UOp:
    """Simplify scalar arithmetic and kernel structure. Not for nodes that have a shape."""
    return graph_rewrite(node, rules, name="simplify", remember=True)


def simplify_given(x: UOp, mask: UOp) -> UOp:
    """An index that is `x` wherever `mask` holds: `(i - 1) % 4` given `1 <= i < 5` is `i - 1`."""
    limited, restore = narrowed(x, mask)
    return simplify(substitute(simplify(limited), restore))


# Indexes.


@rules.rule(UPat({Ops.ADD, Ops.SUB, Ops.NEG, Ops.MUL}, index, name="x"))
def collect_terms(x: UOp) -> UOp:
    if x.op is Ops.MUL:
        return multiply(*x.src)
    return combine(zip(x.src, {Ops.ADD: (1, 1), Ops.SUB: (1, -1), Ops.NEG: (-1,)}[x.op]))


@rules.rule(UPat(Ops.AFFINE, name="x"))
def flatten_sum(x: UOp) -> UOp | None:
    flat = combine(zip(x.src, x.arg[0]), x.arg[1])
    return recombine(x) if flat is x else flat


@rules.rule(UPat({Ops.FLOORDIV, Ops.MOD}, index, name="x"))
def fold_division(x: UOp) -> UOp:
    return divide(*x.src)[x.op is Ops.MOD]


@rules.rule(UPat({Ops.CMPLT, Ops.CMPLE}, src=(UPat.var("a", index), _b), name="x"))
def compare_indexes(x: UOp, a: UOp, b: UOp) -> UOp:
    return less_than(a, combine([(b, 1)], int(x.op is Ops.CMPLE)))


@rules.rule(UPat({Ops.MAX, Ops.MIN}, _EXACT, (_a, _b), name="x"))
def drop_dominated_operand(x: UOp, a: UOp, b: UOp) -> UOp | None:
    if x.dtype is index:
        low, high = bounds(combine([(a, 1), (b, -1)]))
    else:
        low, high = bounds(a)[0] - bounds(b)[1], bounds(a)[1] - bounds(b)[0]
    if low < 0 < high:
        return None
    return a if (low >= 0) == (x.op is Ops.MAX) else b


# Constants.


@rules.rule(UPat(ELEMENTWISE, name="x"))
def fold_constants(x: UOp) -> UOp | None:
    if any(src.op is not Ops.CONST for src in x.src):
        return None
    # A Python float does not keep the bits of a NaN.
    if x.op is Ops.BITCAST and x.src[0].arg != x.src[0].arg:
        return None
    operands = [np.array(src.arg, numpy_type(src.dtype)) for src in x.src]
    value = apply(x.op, x.dtype, operands, x.src[0].dtype).item()
    return None if x.op is Ops.BITCAST and value != value else const(value, x.dtype)


@rules.rule(UPat(ELEMENTWISE | {Ops.AFFINE, Ops.VARIABLE, Ops.BIND}, _EXACT, name="x"))
def fold_known_value(x: UOp) -> UOp | None:
    low, high = bounds(x)
    return const(low, x.dtype) if low == high else None


def _is_exactly(c: UOp, value: float) -> bool:
    return c.arg == value and (
        c.dtype.kind != "f" or math.copysign(1, c.arg) == math.copysign(1, value)
    )


@rules.rule(
    UPat(
        {Ops.ADD, Ops.MUL, Ops.OR, Ops.XOR},
        src=(_a, UPat.const(name="c")),
        either_order=True,
        name="x",
    )
)
@rules.rule(UPat({Ops.SUB, Ops.DIV, Ops.SHL, Ops.SHR}, src=(_a, UPat.const(name="c")), name="x"))
def drop_neutral_operand(x: UOp, a: UOp, c: UOp) -> UOp | None:
    """For floats the neutral addend is -0.0: adding 0.0 would turn -0.0 into 0.0."""
    neutral = {Ops.MUL: 1.0, Ops.DIV: 1.0, Ops.ADD: -0.0}.get(x.op, 0.0)
    return a if _is_exactly(c, neutral) else None


# Casts.


def _holds(dtype: DType, x: UOp) -> bool:
    """Whether every value of `x` is one of `dtype`."""
    if x.dtype.kind == "f":
        return dtype.kind == "f" and dtype.bits >= 32 and dtype.bits >= x.dtype.bits
    return dtype.kind in "iu" and dtype.min <= bounds(x)[0] and bounds(x)[1] <= dtype.max


@rules.rule(UPat(Ops.CAST, src=(UPat(Ops.CAST, src=(_a,), name="b"),), name="x"))
def skip_exact_cast(x: UOp, a: UOp, b: UOp) -> UOp | None:
    return a.cast(x.dtype) if _holds(b.dtype, a) else None


@rules.rule(UPat(Ops.BITCAST, src=(UPat(Ops.BITCAST, src=(_a,)),), name="x"))
def merge_bitcasts(x: UOp, a: UOp) -> UOp:
    return a.bitcast(x.dtype)


def _as_index(x: UOp) -> UOp | None:
    if x.op is Ops.CONST and x.dtype.kind in "iu" and _holds(index, x):
        return const(x.arg)
    from_index = x.op is Ops.CAST and x.src[0].dtype is index
    return x.src[0] if from_index and _holds(x.dtype, x.src[0]) else None


@rules.rule(UPat({Ops.ADD, Ops.SUB, Ops.MUL, Ops.CMPLT, Ops.CMPLE}, _EXACT, (_a, _b), name="x"))
def keep_positions_symbolic(x: UOp, a: UOp, b: UOp) -> UOp | None:
    """`int32(i) + 1` is `int32(i + 1)`, so a mask made of `arange` is one that loops can use."""
    left, right = _as_index(a), _as_index(b)
    if left is None or right is None or a.dtype is index or a.dtype.lanes > 1:
        return None
    if x.op in COMPARISONS:
        return UOp(x.op, x.dtype, (left, right))
    result = UOp(x.op, index, (left, right))
    return result.cast(x.dtype) if _holds(x.dtype, result) and _holds(index, result) else None


# Masks and selection.


@rules.rule(UPat(Ops.AND, dtypes.bool, name="x"))
def order_clauses(x: UOp) -> UOp | None:
    return conjoin(x) if x.dtype.lanes == 1 else None


@rules.rule(UPat(Ops.OR, dtypes.bool, (_a, UPat.const(True, "b")), either_order=True))
def or_true(a: UOp, b: UOp) -> UOp:
    return b


@rules.rule(UPat(Ops.XOR, dtypes.bool, (_a, UPat.const(True)), either_order=True))
def negate_comparison(a: UOp) -> UOp | None:
    limit = as_limit(a)
    return None if limit is None else limit[0] >= limit[1]


@rules.rule(UPat(Ops.WHERE, src=(_x, _a, _b)))
def choose_known_branch(x: UOp, a: UOp, b: UOp) -> UOp | None:
    if x.op is Ops.CONST:
        return a if x.arg else b
    if a is TRUE and b is FALSE:
        return x
    return a if a is b else None


@rules.rule(UPat(Ops.WHERE, src=(_x, UPat(Ops.LOAD, name="a"), UPat.const(0, "b"))))
def mask_the_load(x: UOp, a: UOp, b: UOp) -> UOp | None:
    """Padding costs nothing more if the load was masked anyway."""
    buffer, position, mask = a.src
    if mask is TRUE or not _is_exactly(b, 0.0) or not all(as_limit(c) for c in clauses(x)):
        return None
    mask = conjoin(mask, x)
    return a.with_src((buffer, simplify_given(position, mask), mask))


# Kernel structure.


@rules.rule(UPat(Ops.LOAD, src=(UPat(), UPat(), UPat.const(False)), name="x"))
def drop_dead_load(x: UOp) -> UOp:
    return const(0, x.dtype)


@rules.rule(UPat(Ops.STORE, src=(UPat(), UPat(), UPat(), UPat.const(False))))
def drop_dead_store() -> UOp:
    return NOTHING


@rules.rule(UPat(Ops.GROUP, name="x"))
def flatten_group(x: UOp) -> UOp:
    return group(*x.src)


@rules.rule(UPat(Ops.RESULT, src=(_a, UPat(Ops.GROUP, src=()))))
def skip_loop_that_never_ran(a: UOp) -> UOp:
    return a.src[0]


@rules.rule(UPat({Ops.END, Ops.FOLD}, name="x"))
def drop_trivial_loops(x: UOp) -> UOp | None:
    body, *loops = x.src
    if body is NOTHING or any(bounds(loop.src[0])[1] <= 0 for loop in loops):
        return NOTHING if x.op is Ops.END else const(identity(x.arg, x.dtype), x.dtype)
    # A grid of one workgroup stays, as it marks a kernel that was scheduled by hand.
    plain = (loop for loop in loops if kind_of(loop) not in LAUNCH_KINDS)
    single = {loop: const(0) for loop in plain if loop.src[0] is const(1)}
    if not single or any(node.op in (Ops.CARRY, Ops.RUNNING) for node in toposort(body)):
        return None
    body, *loops = substitute(x, single).src
    return close_like(x, body, *loops)
