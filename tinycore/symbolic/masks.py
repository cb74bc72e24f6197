"""Validity masks: conjunctions of comparisons, and what they tell about an index."""

from __future__ import annotations

import functools
import math

from tinycore.ir.dtype import index
from tinycore.ir.graph import substitute, toposort
from tinycore.ir.ops import ELEMENTWISE, Ops
from tinycore.ir.uop import FALSE, TRUE, UOp, Variable, const
from tinycore.symbolic.affine import affine, build, combine, sort_key
from tinycore.symbolic.bounds import bounds
from tinycore.symbolic.divmod import split_digit

_ARITHMETIC = ELEMENTWISE | {Ops.AFFINE}


def less_than(a: UOp, b: UOp) -> UOp:
    """`a < b` for canonical indexes, in the form `sum < constant` with no common factor."""
    difference = combine([(a, 1), (b, -1)])
    low, high = bounds(difference)
    if high < 0 or low >= 0:
        return TRUE if high < 0 else FALSE
    # 4x + y < 8 is x < 2, where 0 <= y < 4.
    while (digit := split_digit(difference, 0)) is not None:
        difference = digit[1]
    terms, constant = affine(difference)
    common = math.gcd(*terms.values()) or 1
    return build({atom: k // common for atom, k in terms.items()}) < const(-(constant // common))


def as_limit(condition: UOp) -> tuple[UOp, int] | None:
    """(x, c) if `condition` is the canonical index comparison `x < c`."""
    if condition.op is Ops.CMPLT and condition.src[0].dtype is index:
        x, limit = condition.src
        if limit.op is Ops.CONST:
            return x, limit.arg
    return None


def clauses(mask: UOp) -> list[UOp]:
    """The conditions that `mask` requires together."""
    found, pending = [], [mask]
    while pending:
        node = pending.pop()
        if node.op is Ops.AND:
            pending += node.src
        elif node is not TRUE:
            found.append(node)
    return found


def conjoin(*masks: UOp) -> UOp:
    """All of `masks`, in a canonical order, with only the tightest limit on each index."""
    limits: dict[UOp, int] = {}
    others = set()
    for clause in (clause for mask in masks for clause in clauses(mask)):
        if (limit := as_limit(clause)) is None:
            others.add(clause)
        else:
            limits[limit[0]] = min(limit[1], limits.get(limit[0], limit[1]))
    if FALSE in others:
        return FALSE
    for x, c in limits.items():
        opposite = limits.get(combine([(x, -1)]))
        if opposite is not None and c + opposite <= 1:  # no integer is above -opposite and below c
            return FALSE
    kept = sorted([*others, *(x < c for x, c in limits.items())], key=sort_key)
    return functools.reduce(lambda a, b: a & b, kept) if kept else TRUE


def narrowed(x: UOp, mask: UOp) -> tuple[UOp, dict[UOp, UOp]]:
    """`x` with each atom that `mask` limits replaced by a variable within those limits.

    Returns it with the substitution that puts the atoms back.
    """
    limits: dict[UOp, tuple[int, int]] = {}
    for clause in clauses(mask):
        if (limit := as_limit(clause)) is not None and len(affine(limit[0]).terms) == 1:
            ((atom, k),) = affine(limit[0]).terms.items()
            low, high = limits.get(atom, bounds(atom))
            if abs(k) == 1 and affine(limit[0]).constant == 0:
                c = limit[1]
                limits[atom] = (low, min(high, c - 1)) if k == 1 else (max(low, 1 - c), high)
    stand_ins = {
        atom: Variable(f"(limited {number})", low, high)
        for number, (atom, (low, high)) in enumerate(limits.items())
        if low <= high
    }
    # Only arithmetic is narrowed. A range is known by its node, so its size must stay as it is,
    # and a load in `x` runs where `mask` is false too, so it must keep its own mask.
    reached = toposort(x, lambda node: node.src if node.op in _ARITHMETIC else ())
    untouched = {node: node for node in reached if node.op not in _ARITHMETIC}
    restore = {variable: atom for atom, variable in stand_ins.items()}
    return substitute(x, untouched | stand_ins), restore
