"""The form of every node at each level of the IR, and the verifier that holds a graph to it.

A rule answers with what is wrong with its node, or with None. Sources are checked before the nodes
that use them, and a node's rules in the order written, so each rule may rely on those before it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import Enum

from tinycore.ir.dtype import dtypes, index, void
from tinycore.ir.graph import toposort
from tinycore.ir.loops import buffer_of, kind_of, ranges_of
from tinycore.ir.ops import (
    BINARY,
    COMPARISONS,
    ELEMENTWISE,
    LANE_KINDS,
    MOVEMENT,
    REDUCTIONS,
    TRANSCENDENTAL,
    UNARY,
    Ops,
    RangeKind,
)
from tinycore.ir.pattern import PatternMatcher, UPat
from tinycore.ir.shape import NO_TAP, Shape, shape_of, sizes_of, spans_of, tensor_sources
from tinycore.ir.uop import UOp, const

Fault = str | None


class Level(Enum):
    TENSOR = "tensor"  # a SINK over nodes that have shapes
    KERNEL = "kernel"  # an effect over scalars, in ranges
    PROGRAM = "program"  # what a renderer takes: machine integers, plain loops, vectors


class SpecError(RuntimeError):
    """A pass left a graph that breaks the spec."""


def _ops(names: str) -> frozenset[Ops]:
    return frozenset(Ops[name] for name in names.split())


_EVERYWHERE = ELEMENTWISE | _ops("CONST VARIABLE PARAM STORE AFTER")
_ON_TENSORS = MOVEMENT | _ops(
    "BIND VALUE IOTA REDUCE SCAN GATHER SCATTER ARGSORT RANK CUSTOM"
    " CONTIGUOUS TEXELS WAIT DETACH COPY SINK"
)
_IN_LOOPS = _ops(
    "GROUP RANGE END LOAD PREFETCH SCRATCH CARRY UPDATE RESULT BROADCAST PACK SHUFFLE"
    " SHARED FETCH BARRIER EXCHANGE LOAD_MATRIX MMA IMAGE READ_IMAGE WRITE_IMAGE"
)
_ALLOWED = {
    Level.TENSOR: _EVERYWHERE | _ON_TENSORS | _ops("AFFINE"),
    Level.KERNEL: _EVERYWHERE | _IN_LOOPS | _ops("AFFINE FOLD RUNNING DOT"),
    Level.PROGRAM: _EVERYWHERE | _IN_LOOPS | _ops("RAMP DOT HORIZONTAL"),
}
_EFFECTS = _ops("STORE WRITE_IMAGE PREFETCH FETCH BARRIER GROUP END UPDATE")
_BUFFERS = _ops("PARAM SCRATCH SHARED AFTER IMAGE")
_WITHOUT_ARG = ELEMENTWISE | _ops(
    "BIND GATHER ARGSORT CONTIGUOUS WAIT DETACH STORE AFTER GROUP END LOAD UPDATE RESULT BROADCAST"
)
_SOURCE_COUNTS: dict[Ops, tuple[int, float]] = {
    op: counts
    for ops, counts in (
        (_ops("CONST VARIABLE VALUE SHARED"), (0, 0)),
        (UNARY | _ops("PERMUTE FLIP REDUCE SCAN ARGSORT RANK CONTIGUOUS DETACH COPY"), (1, 1)),
        (_ops("RANGE RAMP BROADCAST HORIZONTAL EXCHANGE TEXELS IMAGE"), (1, 1)),
        (BINARY | _ops("BIND RUNNING PREFETCH UPDATE RESULT SHUFFLE LOAD_MATRIX"), (2, 2)),
        (_ops("WHERE MULADD DOT MMA LOAD READ_IMAGE"), (3, 3)),
        (_ops("FETCH WRITE_IMAGE"), (5, 5)),
        (_ops("RESHAPE EXPAND SHRINK PAD WINDOW SPREAD CUSTOM WAIT AFFINE"), (1, math.inf)),
        (_ops("GATHER SCATTER STORE AFTER END FOLD CARRY PACK"), (2, math.inf)),
    )
    for op in ops
}
_OPERAND_KINDS = {
    op: kinds
    for ops, kinds in (
        (TRANSCENDENTAL | _ops("FLOOR TRUNC ROUND SQRT DIV"), "f"),
        (_ops("FLOORDIV MOD TRUNCDIV TRUNCMOD SHL SHR"), "iu"),
        (_ops("AND OR XOR"), "biu"),
        (_ops("NEG ABS SUB MULADD"), "iuf"),
    )
    for op in ops
}
_LAUNCH_SCALARS = (dtypes.float32, dtypes.float64, dtypes.int32, dtypes.int64)

_common, _tensor, _loops = PatternMatcher(), PatternMatcher(), PatternMatcher()


def _node(ops: Ops | Iterable[Ops] | None = None) -> UPat:
    return UPat(ops, name="x")


def _unless(holds: object, fault: str) -> Fault:
    return None if holds else fault


def _is_tuple(arg: object, length: int | None = None) -> bool:
    return isinstance(arg, tuple) and length in (None, len(arg))


def _are_ints(arg: object, length: int | None = None) -> bool:
    return isinstance(arg, tuple) and _is_tuple(arg, length) and all(type(n) is int for n in arg)


def _is_reduction(arg: object) -> bool:
    return isinstance(arg, Ops) and arg in REDUCTIONS


# Every level. `ctx` is the level.


@_common.rule(_node())
def form(ctx: Level, x: UOp) -> Fault:
    if x.op not in _ALLOWED[ctx]:
        return f"{x.op} does not occur at this level"
    fewest, most = _SOURCE_COUNTS.get(x.op, (0, math.inf))
    if not fewest <= len(x.src) <= most:
        return f"takes {'at least ' * (most > fewest)}{fewest} sources, not {len(x.src)}"
    if x.op in _WITHOUT_ARG and x.arg is not None:
        return "takes no arg"
    if x.dtype.lanes > 1 and ctx is Level.TENSOR:
        return "a tensor holds scalars"
    if x.dtype.scalar is index and ctx is Level.PROGRAM:
        return "a program has no index dtype"
    if x.op is Ops.SINK or (x.op in _EFFECTS and x.op is not Ops.UPDATE):
        return _unless(x.dtype is void, "has no value, so its dtype is void")
    return _unless(x.dtype is not void or x.op is Ops.UPDATE, "has a value, so it cannot be void")


@_common.rule(_node(Ops.CONST))
def constant(x: UOp) -> Fault:
    is_exact = type(x.arg) in (bool, int, float) and const(x.arg, x.dtype) is x
    return _unless(is_exact, f"{x.arg!r} is not a value of {x.dtype.name}")


@_common.rule(_node(Ops.VARIABLE))
def variable(x: UOp) -> Fault:
    if not _is_tuple(x.arg, 3) or not isinstance(x.arg[0], str):
        return "the arg is (name, lowest, highest)"
    if x.arg[1:] == (None, None):
        return _unless(x.dtype in _LAUNCH_SCALARS, "with no bounds it is a 32 or 64-bit scalar")
    if not _are_ints(x.arg[1:]) or x.arg[1] > x.arg[2]:
        return "the bounds are two ints, the lowest first"
    return _unless(x.dtype in (index, dtypes.int32, dtypes.int64), "with bounds it is an integer")


@_common.rule(_node(Ops.AFFINE))
def affine_sum(x: UOp) -> Fault:
    if not (_is_tuple(x.arg, 2) and _are_ints(x.arg[0], len(x.src)) and _are_ints(x.arg[1:])):
        return "the arg is (one coefficient for each source, constant)"
    return _unless(all(n.dtype is index for n in (x, *x.src)), "it and its sources are indexes")


@_common.rule(_node(ELEMENTWISE))
def elementwise_dtypes(x: UOp) -> Fault:
    if any(src.dtype is void for src in x.src):
        return "an operand has no value"
    if any(src.dtype.lanes != x.dtype.lanes for src in x.src):
        return f"every source must have its {x.dtype.lanes} lanes"
    if x.op is Ops.WHERE and x.src[0].dtype.kind != "b":
        return "the condition must be bool"
    operands = [src.dtype for src in x.src[x.op is Ops.WHERE :]]
    operand = operands[0]
    if x.op is Ops.CAST:
        return None
    if x.op is Ops.BITCAST:
        return _unless(operand.bits == x.dtype.bits, f"{operand.name} has another width")
    if any(other is not operand for other in operands):
        return f"the operands differ in dtype: {', '.join(other.name for other in operands)}"
    if operand.kind not in _OPERAND_KINDS.get(x.op, "biuf"):
        return f"is not defined for {operand.name}"
    result = dtypes.bool.vec(operand.lanes) if x.op in COMPARISONS else operand
    return _unless(x.dtype is result, f"the result must be {result.name}")


@_common.rule(
    _node(
        MOVEMENT
        | _ops("BIND REDUCE SCAN GATHER SCATTER CONTIGUOUS WAIT DETACH COPY AFTER")
        | _ops("RANGE FOLD RUNNING CARRY RESULT EXCHANGE")
    )
)
def keeps_dtype(x: UOp) -> Fault:
    source = x.src[0].dtype
    return _unless(x.dtype is source, f"must have its first source's dtype, {source.name}")


# Tensors.


def _may_be_equal(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and not any(_ints(m, n) and m != n for m, n in zip(a, b))


def _ints(*sizes: object) -> bool:
    return _are_ints(sizes)


def _one_shape(nodes: Iterable[UOp], what: str, or_scalar: bool = False) -> Fault:
    shapes = [shape for shape in map(shape_of, nodes) if shape or not or_scalar]
    agree = all(_may_be_equal(a, b) for a in shapes for b in shapes)
    return _unless(agree, f"{what} differ in shape: {shapes}")


def _are_axes(axes: tuple[int, ...], of: UOp) -> bool:
    rank = len(shape_of(of))
    return _are_ints(axes) and len(set(axes)) == len(axes) and all(0 <= a < rank for a in axes)


@_tensor.rule(_node(_ops("SINK STORE ARGSORT RANK GATHER SCATTER")))
def sources_have_values(x: UOp) -> Fault:
    return _unless(all(src.dtype is not void for src in x.src), "a source has no value")


@_tensor.rule(_node(Ops.SINK))
def sink(x: UOp) -> Fault:
    return _unless(_is_tuple(x.arg), "the arg is a tuple")


@_tensor.rule(_node(Ops.VALUE))
def value(x: UOp) -> Fault:
    return _unless(_is_tuple(getattr(x.arg, "shape", None)), "the arg must have a shape")


@_tensor.rule(_node(Ops.BIND))
def binding(x: UOp) -> Fault:
    bound, given = x.src
    if bound.op is not Ops.VARIABLE or given.op is not Ops.CONST or given.dtype is not x.dtype:
        return "the sources are a VARIABLE and a CONST of its dtype"
    _, lowest, highest = bound.arg
    return _unless(lowest is None or lowest <= given.arg <= highest, "the value is out of bounds")


@_tensor.rule(_node(Ops.AFFINE))
def sum_of_scalars(x: UOp) -> Fault:
    return _unless(not any(map(shape_of, x.src)), "its sources are scalars")


@_tensor.rule(_node(ELEMENTWISE))
def elementwise_shapes(x: UOp) -> Fault:
    return _one_shape(x.src, "the operands", or_scalar=True)


@_tensor.rule(_node(_ops("PARAM IOTA RESHAPE EXPAND SHRINK PAD WINDOW SPREAD")))
def sizes(x: UOp) -> Fault:
    if not _is_tuple(x.arg) or not all(size is None or _ints(size) for size in x.arg):
        return "the arg is a tuple of ints, with None for each symbolic size"
    symbolic = x.src[len(tensor_sources(x)) :]
    if len(symbolic) != x.arg.count(None):
        return "needs one source for each None in its arg"
    if any(size.dtype is not index or shape_of(size) for size in symbolic):
        return "a symbolic size is a scalar index"
    is_window = x.op in (Ops.WINDOW, Ops.SPREAD)
    return _unless(is_window or all(n is None or n >= 0 for n in x.arg), "a size is negative")


@_tensor.rule(_node(Ops.PARAM))
def tensor_parameter(x: UOp) -> Fault:
    return _unless(_are_ints(x.arg[:1], 1), "the arg is (slot, *sizes)")


@_tensor.rule(_node(Ops.IOTA))
def iota(x: UOp) -> Fault:
    if not _are_ints(x.arg[:1], 1) or not _are_axes(x.arg[:1], x):
        return "the arg is (one of its axes, *sizes)"
    return _unless(x.dtype is index, "its dtype is index")


@_tensor.rule(_node(Ops.RESHAPE))
def reshape(x: UOp) -> Fault:
    old, new = shape_of(x.src[0]), shape_of(x)
    fits = not _ints(*old, *new) or math.prod(old) == math.prod(new)
    return _unless(fits, f"{old} and {new} differ in their number of elements")


@_tensor.rule(_node(Ops.EXPAND))
def expand(x: UOp) -> Fault:
    old, new = shape_of(x.src[0]), shape_of(x)
    fits = len(old) == len(new) and all(m in (1, n) for m, n in zip(old, new) if _ints(m, n))
    return _unless(fits, f"only axes of size 1 can grow, so {old} cannot become {new}")


@_tensor.rule(_node({Ops.PERMUTE, Ops.FLIP}))
def reorder(x: UOp) -> Fault:
    shape = shape_of(x.src[0])
    if not _are_axes(x.arg, x.src[0]):
        return f"the arg names axes of {shape}, none of them twice"
    return _unless(x.op is Ops.FLIP or len(x.arg) == len(shape), f"an axis of {shape} is missing")


@_tensor.rule(_node({Ops.SHRINK, Ops.PAD}))
def spans(x: UOp) -> Fault:
    shape = shape_of(x.src[0])
    if len(x.arg) != 2 * len(shape):
        return f"needs two sizes for each axis of {shape}"
    for old, (start, new) in zip(shape, spans_of(x)):
        inner, outer = (new, old) if x.op is Ops.SHRINK else (old, new)
        if _ints(start, inner, outer) and start + inner > outer:
            return f"{inner} elements from {start} on do not fit in {outer}"
    return None


@_tensor.rule(_node({Ops.WINDOW, Ops.SPREAD}))
def window(x: UOp) -> Fault:
    if len(x.arg) != 5 or not _ints(x.arg[0], *x.arg[2:]) or (x.arg[1] or 0) < 0:
        return "the arg is (axis, length, step, tap, dilation); only the length may be symbolic"
    axis, _, step, tap, dilation = x.arg
    shape = shape_of(x.src[0])
    if not _are_axes((axis,) if tap == NO_TAP else (axis, tap), x.src[0]):
        return f"the axis and the tap are two axes of {shape}"
    old, new, taps = shape[axis], sizes_of(x)[1], 1 if tap == NO_TAP else shape[tap]
    count, whole = (new, old) if x.op is Ops.WINDOW else (old, new)
    if not _ints(count, whole, taps) or 0 in (count, taps):
        return None
    last = (count - 1) * step + (taps - 1) * dilation
    return _unless(0 <= last < whole, f"position {last} is outside an axis of {whole}")


@_tensor.rule(_node({Ops.REDUCE, Ops.SCAN}))
def reduction(x: UOp) -> Fault:
    if not _is_tuple(x.arg, 2) or not _is_reduction(x.arg[0]):
        return "the arg is ADD, MUL, MAX or MIN, then where it applies"
    axes = x.arg[1] if x.op is Ops.REDUCE else x.arg[1:]
    return _unless(_are_axes(axes, x.src[0]), f"{axes} are not axes of {shape_of(x.src[0])}")


@_tensor.rule(_node({Ops.GATHER, Ops.SCATTER}))
def positions(x: UOp) -> Fault:
    base, given = x.src[0], x.src[1 if x.op is Ops.GATHER else 2 :]
    if len(given) != len(shape_of(base)):
        return f"needs one position tensor for each axis of {shape_of(base)}"
    if any(position.dtype is not index for position in given):
        return "positions have dtype index"
    return _one_shape(x.src[1:], "the sources after the first")


@_tensor.rule(_node(Ops.SCATTER))
def scatter(x: UOp) -> Fault:
    if x.src[1].dtype is not x.dtype:
        return "the values must have the base's dtype"
    return _unless(
        x.arg in (None, Ops.STORE) or _is_reduction(x.arg), "the arg is a reduction, None or STORE"
    )


@_tensor.rule(_node({Ops.ARGSORT, Ops.RANK}))
def ordering(x: UOp) -> Fault:
    keys = x.src[0]
    if not shape_of(keys) or not dtypes.is_int(keys.dtype) or not dtypes.is_int(x.dtype):
        return "takes integers with at least one axis, and gives integers"
    if x.op is Ops.ARGSORT:
        return _unless(dtypes.is_unsigned(keys.dtype), "the keys are unsigned")
    return _unless(_ints(x.arg) and x.arg > 0, "the arg is the number of different digits")


@_tensor.rule(_node(Ops.STORE))
def write(x: UOp) -> Fault:
    if len(x.src) != 2:
        return "the sources are a view and a value"
    view, written = x.src
    if view.dtype is not written.dtype:
        return f"stores {written.dtype.name} in a view of {view.dtype.name}"
    return _one_shape(x.src, "the view and the value") if shape_of(written) else None


@_tensor.rule(_node(Ops.TEXELS))
def texels(x: UOp) -> Fault:
    if x.dtype is not dtypes.float32 or x.src[0].dtype is not x.dtype or not _ints(*shape_of(x)):
        return "holds a float32 tensor of a fixed shape"
    if not (_is_tuple(x.arg, 4) and all(map(_are_ints, (*x.arg[:2], x.arg[2:])))):
        return "the arg is (axes down, axes across, bits, multiple of the pitch)"
    each_once = sorted(x.arg[0] + x.arg[1]) == list(range(len(shape_of(x))))
    return _unless(each_once and x.arg[1], "each axis goes down or across, and at least one across")


# Kernels and programs.


def _is_position(node: UOp, level: Level) -> bool:
    widths = (dtypes.int32, dtypes.int64) if level is Level.PROGRAM else (index,)
    return node.dtype.scalar in widths and node.op not in _BUFFERS


def _is_value(node: UOp) -> bool:
    return node.op not in _BUFFERS and node.op not in _EFFECTS


@_loops.rule(
    _node(ELEMENTWISE | _ops("AFFINE FOLD RUNNING CARRY UPDATE RAMP BROADCAST SHUFFLE HORIZONTAL"))
)
def operands_are_values(x: UOp) -> Fault:
    return _unless(all(map(_is_value, x.src)), "a buffer or an effect is not a value")


@_loops.rule(_node({Ops.PARAM, Ops.SCRATCH, Ops.SHARED}))
def buffer(ctx: Level, x: UOp) -> Fault:
    if not _are_ints(x.arg, 2) or min(x.arg) < 0 or (x.op is Ops.PARAM and x.src):
        return "a buffer is flat: its arg is (number, count of elements)"
    if x.dtype.lanes > 1:
        return "a buffer holds scalars"
    return _unless(all(_is_position(src, ctx) for src in x.src), "it lives inside ranges")


@_loops.rule(_node(Ops.AFTER))
def ordered_buffer(x: UOp) -> Fault:
    return _unless(x.src[0].op in _BUFFERS, "the first source is a buffer")


@_loops.rule(_node({Ops.LOAD, Ops.STORE}))
def access(ctx: Level, x: UOp) -> Fault:
    if x.op is Ops.STORE and len(x.src) != 4:
        return "the sources are a buffer, a position, a value and a mask"
    memory, position, mask = x.src[0], x.src[1], x.src[-1]
    moved = x if x.op is Ops.LOAD else x.src[2]
    if memory.op not in _BUFFERS:
        return "the first source is a buffer"
    if not _is_position(position, ctx):
        return f"a position is {'an int32 or int64' if ctx is Level.PROGRAM else 'an index'}"
    if mask.dtype.kind != "b" or not _is_value(mask):
        return "the mask must be bool"
    if moved.dtype.scalar is not memory.dtype or not _is_value(moved):
        return f"the value must have the buffer's dtype, {memory.dtype.name}"
    fits = {position.dtype.lanes, mask.dtype.lanes} <= {1, moved.dtype.lanes}
    return _unless(fits, "the position and the mask are scalars or have the value's lanes")


@_loops.rule(_node({Ops.GROUP, Ops.END}))
def effects(x: UOp) -> Fault:
    members = x.src if x.op is Ops.GROUP else x.src[:1]
    return _unless(all(member.op in _EFFECTS for member in members), "holds effects, not values")


@_loops.rule(_node(Ops.RANGE))
def loop(ctx: Level, x: UOp) -> Fault:
    if not (_is_tuple(x.arg, 2) and _ints(x.arg[0]) and isinstance(x.arg[1], RangeKind)):
        return "the arg is (number, RangeKind)"
    if not _is_position(x.src[0], ctx) or x.dtype.lanes > 1:
        return "its size is a scalar of the dtype that positions have"
    is_left = ctx is Level.PROGRAM and kind_of(x) in LANE_KINDS
    return _unless(not is_left, "a program has no vector or unroll ranges")


@_loops.rule(_node({Ops.END, Ops.FOLD}))
def closes_ranges(ctx: Level, x: UOp) -> Fault:
    closed = x.src[1:]
    if any(node.op is not Ops.RANGE for node in closed) or len(set(closed)) != len(closed):
        return "the later sources are ranges, none of them twice"
    if any(ranges_of(outer).intersection(closed[i + 1 :]) for i, outer in enumerate(closed)):
        return "the size of a range depends on one inside it"
    return _unless(ctx is Level.KERNEL or len(closed) == 1, "in a program it closes one range")


@_loops.rule(_node({Ops.FOLD, Ops.RUNNING, Ops.HORIZONTAL}))
def folds_with_a_reduction(x: UOp) -> Fault:
    if x.op is Ops.HORIZONTAL and x.dtype.kind == "b" and x.arg in (Ops.AND, Ops.OR):
        return None
    return _unless(_is_reduction(x.arg), "the arg is ADD, MUL, MAX or MIN")


@_loops.rule(_node(Ops.RUNNING))
def running(x: UOp) -> Fault:
    over = x.src[1]
    in_order = over.op is Ops.RANGE and kind_of(over) is RangeKind.SERIAL
    return _unless(in_order, "the second source is a serial range")


@_loops.rule(_node(Ops.CARRY))
def carry(ctx: Level, x: UOp) -> Fault:
    if x.src[1].op is not Ops.RANGE or not all(_is_position(src, ctx) for src in x.src[2:]):
        return "the start is followed by a range, then by indexes"
    return _unless(_ints(x.arg), "the arg is a number")


@_loops.rule(_node({Ops.UPDATE, Ops.RESULT}))
def uses_carry(x: UOp) -> Fault:
    carried, other = x.src
    if carried.op is not Ops.CARRY:
        return "the first source is a CARRY"
    if x.op is Ops.UPDATE:
        return _unless(other.dtype is carried.dtype, "the next value must have the carry's dtype")
    is_over = other.op is Ops.END and carried.src[1] not in ranges_of(other)
    return _unless(is_over, "the second source is the END of the carry's loop")


@_loops.rule(_node({Ops.RAMP, Ops.BROADCAST}))
def spreads_a_scalar(x: UOp) -> Fault:
    if x.dtype.lanes == 1 or x.src[0].dtype is not x.dtype.scalar:
        return "makes a vector of its scalar source's dtype"
    is_whole = x.op is Ops.BROADCAST or (dtypes.is_int(x.dtype) and _ints(x.arg))
    return _unless(is_whole, "a ramp and its step are integers")


@_loops.rule(_node(Ops.SHUFFLE))
def shuffle(x: UOp) -> Fault:
    a, b = (src.dtype for src in x.src)
    if not a.scalar is b.scalar is x.dtype.scalar:
        return "it and its sources have one element type"
    picks = _are_ints(x.arg, x.dtype.lanes) and all(0 <= n < a.lanes + b.lanes for n in x.arg)
    return _unless(picks, "the arg names a lane of the sources for each of its own")


@_loops.rule(_node(Ops.HORIZONTAL))
def horizontal(x: UOp) -> Fault:
    return _unless(x.dtype is x.src[0].dtype.scalar, "gives a scalar of its source's dtype")


@_loops.rule(_node(Ops.PACK))
def pack(x: UOp) -> Fault:
    fits = len(x.src) == x.dtype.lanes and all(src.dtype is x.dtype.scalar for src in x.src)
    return _unless(fits, "takes one scalar of its dtype for each lane")


# Workgroups.


@_loops.rule(_node(Ops.BARRIER))
def barrier(x: UOp) -> Fault:
    if x.arg is not None and not (_ints(x.arg) and x.arg >= 0):
        return "the arg is None or a count"
    return reached_by_all(x)


@_loops.rule(_node(_ops("EXCHANGE LOAD_MATRIX MMA")))
def reached_by_all(x: UOp) -> Fault:
    around = (outer for loop in ranges_of(x) for outer in ranges_of(loop.src[0]))
    differs = any(kind_of(outer) is RangeKind.LOCAL for outer in around)
    return _unless(not differs, "is in a loop whose length differs between work items")


@_loops.rule(_node(Ops.EXCHANGE))
def exchange(x: UOp) -> Fault:
    if x.dtype.bits != 32 or x.dtype.lanes > 1:
        return "takes a scalar of 32 bits"
    return _unless(_ints(x.arg) and x.arg > 0, "the arg is a positive distance")


@_loops.rule(_node({Ops.FETCH, Ops.LOAD_MATRIX}))
def uses_shared_memory(ctx: Level, x: UOp) -> Fault:
    if buffer_of(x.src[0]).op is not Ops.SHARED or not _is_position(x.src[1], ctx):
        return "starts with shared memory and a position in it"
    element = x.src[0].dtype
    if x.op is Ops.LOAD_MATRIX:
        fits = x.dtype.scalar is element and element.itemsize * x.dtype.lanes in (4, 8, 16)
        return _unless(fits, "gives 4, 8 or 16 bytes of the buffer's dtype")
    if buffer_of(x.src[2]).op is not Ops.PARAM or x.src[2].dtype is not element:
        return "copies from a PARAM of the same dtype"
    return _unless(_ints(x.arg) and x.arg * element.itemsize in (4, 8, 16), "copies 4 to 16 bytes")


@_loops.rule(_node(Ops.MMA))
def matrix_instruction(x: UOp) -> Fault:
    left, right, total = (src.dtype for src in x.src)
    fits = isinstance(x.arg, str) and left.scalar is right.scalar and total is x.dtype
    return _unless(fits, "takes two factors of one dtype and a total of its own, and a name")


# Images.


@_loops.rule(_node(Ops.IMAGE))
def image(x: UOp) -> Fault:
    if not _are_ints(x.arg, 4) or min(x.arg) < 1 or x.arg[3] not in (16, 32):
        return "the arg is (width, height, pitch, 16 or 32)"
    (width, height, pitch, bits), memory = x.arg, x.src[0]
    if x.dtype is not dtypes.float32 or memory.op is not Ops.PARAM or memory.dtype.bits != bits:
        return "is a float32 view of a PARAM of its bits"
    fits = width * bits // 2 <= pitch and height * pitch <= memory.arg[1] * bits // 8
    return _unless(fits, "a row must fit in the pitch, and all rows in the buffer")


@_loops.rule(_node({Ops.READ_IMAGE, Ops.WRITE_IMAGE}))
def texel_access(ctx: Level, x: UOp) -> Fault:
    places = all(_is_position(at, ctx) and at.dtype.lanes == 1 for at in x.src[1:3])
    if x.src[0].op is not Ops.IMAGE or not places:
        return "starts with an IMAGE, then x and y"
    if x.op is Ops.WRITE_IMAGE and x.src[4].dtype is not dtypes.bool:
        return "the mask must be one bool"
    moved = x if x.op is Ops.READ_IMAGE else x.src[3]
    return _unless(moved.dtype is dtypes.float32.vec(4), "a texel is four float32s")


SPECS = {Level.TENSOR: _common + _tensor, Level.KERNEL: _common + _loops}
SPECS[Level.PROGRAM] = SPECS[Level.KERNEL]


def _root_fault(root: UOp, level: Level) -> Fault:
    if level is Level.TENSOR:
        return _unless(root.op is Ops.SINK, "the root is a SINK")
    if root.op not in (Ops.END, Ops.STORE, Ops.WRITE_IMAGE, Ops.GROUP):
        return "the root is an END, a STORE or a GROUP"
    still_open = sorted(map(repr, ranges_of(root)))
    return _unless(not still_open, f"nothing closes {', '.join(still_open)}")


def _error(node: UOp, level: Level, after: str, rule: str, fault: str) -> SpecError:
    return SpecError(
        f"after {after!r} the {level.value} graph breaks the rule {rule!r}: {fault}\n"
        f"  at the {node.op} of dtype {node.dtype.name}: {_brief(node)}"
    )


def _brief(node: UOp) -> str:
    try:
        return repr(node)[:400]
    except (TypeError, IndexError, AttributeError):  # repr relies on a well-formed node
        return f"{len(node.src)} sources, arg {node.arg!r}"


def verify(root: UOp, level: Level, after: str) -> None:
    """Raise `SpecError` unless the graph that the pass `after` left is valid at `level`."""
    spec = SPECS[level]
    for node in toposort(root):
        if (broken := spec.first_match(node, level)) is not None:
            raise _error(node, level, after, broken[0].function.__name__, broken[1])
    if (fault := _root_fault(root, level)) is not None:
        raise _error(root, level, after, "root", fault)
