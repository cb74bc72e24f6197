"""Einstein summation, as a sequence of contractions of two operands each."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tinycore.ir.ops import Ops
from tinycore.ir.shape import Shape, expand, permute, reduce, reshape, shape_of
from tinycore.ir.uop import Size, UOp
from tinycore.symbolic.bounds import highest
from tinycore.tensor.arguments import ShapeError
from tinycore.tensor.layout import diagonal_of

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
Labels = tuple[str, ...]


class _Factor(NamedTuple):
    node: UOp
    labels: Labels


def _hidden(count: int) -> Labels:
    """Labels for the axes of an ellipsis. They count from its end, as broadcasting does."""
    return tuple(f".{distance}" for distance in range(count, 0, -1))


def _split(term: str, formula: str) -> tuple[str, bool, str]:
    if (match := _TERM.fullmatch(term)) is None:
        raise ShapeError(f"{term!r} in the formula {formula!r} is not letters and one ellipsis")
    return match[1], bool(match[2]), match[3]


def _parse(formula: str, shapes: Sequence[Shape]) -> tuple[list[Labels], Labels]:
    left, arrow, right = "".join(formula.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ShapeError(f"the formula {formula!r} takes {len(terms)} operands, not {len(shapes)}")
    inputs, widest = [], 0
    for term, shape in zip(terms, shapes):
        front, has_ellipsis, back = _split(term, formula)
        extra = len(shape) - len(front + back)
        if extra < 0 or (extra and not has_ellipsis):
            raise ShapeError(f"{term!r} in the formula {formula!r} does not fit the shape {shape}")
        inputs.append((*front, *_hidden(extra), *back))
        widest = max(widest, extra)
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    front, has_ellipsis, back = _split(right, formula)
    output = (*front, *_hidden(widest * has_ellipsis), *back)
    if len(set(output)) != len(output) or not set(front + back) <= set(left):
        raise ShapeError(f"each output letter of {formula!r} must occur once, and in an operand")
    return inputs, output


def _without_repeats(node: UOp, labels: Labels, formula: str) -> _Factor:
    while label := next((x for x in labels if labels.count(x) > 1), None):
        first = labels.index(label)
        second, shape = labels.index(label, first + 1), shape_of(node)
        if shape[first] != shape[second]:
            raise ShapeError(f"{label!r} in {formula!r} has two sizes in the shape {shape}")
        node = diagonal_of(node, first, second)
        labels = (*[x for at, x in enumerate(labels) if at not in (first, second)], label)
    return _Factor(node, labels)


def _aligned(factor: _Factor, labels: Labels, sizes: dict[str, Size]) -> UOp:
    """`factor` with the axes `labels`, repeated along those that it lacks."""
    own = dict(zip(factor.labels, shape_of(factor.node)))
    node = permute(factor.node, [factor.labels.index(x) for x in labels if x in own])
    return expand(reshape(node, [own.get(x, 1) for x in labels]), [sizes[x] for x in labels])


def _contracted(factors: Sequence[_Factor], keep: Labels, sizes: dict[str, Size]) -> _Factor:
    """The product of one or two factors, summed over the labels that `keep` lacks."""
    labels = tuple(dict.fromkeys([*keep, *[x for factor in factors for x in factor.labels]]))
    first, *rest = [_aligned(factor, labels, sizes) for factor in factors]
    total = reduce(first * rest[0] if rest else first, Ops.ADD, range(len(keep), len(labels)))
    return _Factor(reshape(total, [sizes[x] for x in keep]), keep)


def _needed(factors: Sequence[_Factor], chosen: Collection[int], output: Labels) -> Labels:
    """The labels of the chosen factors that the output or another factor also has."""
    later = {x for at, factor in enumerate(factors) if at not in chosen for x in factor.labels}
    own = dict.fromkeys(x for at in chosen for x in factors[at].labels)
    return (*[x for x in output if x in own], *[x for x in own if x in later and x not in output])


def einsum(formula: str, operands: Sequence[UOp]) -> UOp:
    shapes = [shape_of(node) for node in operands]
    inputs, output = _parse(formula, shapes)
    factors = [_without_repeats(node, labels, formula) for node, labels in zip(operands, inputs)]
    sizes: dict[str, Size] = {}
    for factor in factors:
        for label, size in zip(factor.labels, shape_of(factor.node)):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                listed = " and ".join(map(str, shapes))
                raise ShapeError(f"the shapes {listed} do not fit the formula {formula!r}")
    for at, factor in enumerate(factors):
        if len(keep := _needed(factors, [at], output)) < len(factor.labels):
            factors[at] = _contracted([factor], keep, sizes)

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        """Outer products come last, and otherwise the smallest result first."""
        is_outer = set(factors[pair[0]].labels).isdisjoint(factors[pair[1]].labels)
        return is_outer, math.prod(highest(sizes[x]) for x in _needed(factors, pair, output))

    while len(factors) > 1:
        pair = min(itertools.combinations(range(len(factors)), 2), key=cost)
        result = _contracted([factors[at] for at in pair], _needed(factors, pair, output), sizes)
        factors = [factor for at, factor in enumerate(factors) if at not in pair] + [result]
    return _aligned(factors[0], output, sizes)
