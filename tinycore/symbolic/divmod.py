"""Floor division and remainder of canonical indexes, folded as far as the bounds allow."""

from __future__ import annotations

import functools
import math

from tinycore.ir.ops import Ops
from tinycore.ir.uop import UOp, const
from tinycore.symbolic.affine import affine, build, combine, factors, monomial, multiply
from tinycore.symbolic.bounds import bounds


def split_multiples(x: UOp, divisor: int) -> tuple[UOp, UOp]:
    """(q, r) with `x = divisor*q + r`; `r` has the terms that are no multiple of the divisor."""
    terms, constant = affine(x)
    whole = {atom: k // divisor for atom, k in terms.items() if k % divisor == 0}
    rest = {atom: k for atom, k in terms.items() if k % divisor}
    return build(whole, constant // divisor), build(rest, constant % divisor)


def split_digit(x: UOp, divisor: int) -> tuple[int, UOp, UOp] | None:
    """(g, high, low) with `x = g*high + low` and `0 <= low < g`, for a factor g of `divisor`."""
    candidates = {math.gcd(k, divisor) for k in affine(x).terms.values()}
    candidates.add(math.gcd(*candidates))
    for base in sorted(candidates - {0, 1}, reverse=True):
        high, low = split_multiples(x, base)
        least, most = bounds(low)
        if (carry := least // base) == most // base:
            return base, combine([(high, 1)], carry), combine([(low, 1)], -carry * base)
    return None


def _lone_atom(x: UOp, op: Ops) -> tuple[UOp, UOp, UOp] | None:
    """(y, d, rest) if `x` is `op(y, d) + rest` for a positive d."""
    for atom, k in affine(x).terms.items():
        if k == 1 and atom.op is op and bounds(atom.src[1])[0] > 0:
            return atom.src[0], atom.src[1], combine([(x, 1), (atom, -1)])
    return None


def _quotient(x: UOp, divisor: UOp) -> UOp:
    """`x // divisor` for a positive divisor. `(y // 2 + z) // 3` is `(y + 2z) // 6`."""
    if (inner := _lone_atom(x, Ops.FLOORDIV)) is None:
        return x // divisor
    y, first, rest = inner
    return divide(combine([(y, 1), (multiply(rest, first), 1)]), multiply(first, divisor))[0]


def _by_constant(x: UOp, divisor: int) -> tuple[UOp, UOp]:
    whole, rest = split_multiples(x, divisor)
    least, most = bounds(rest)
    if (carry := least // divisor) == most // divisor:
        return combine([(whole, 1)], carry), combine([(rest, 1)], -carry * divisor)
    if (digit := split_digit(rest, divisor)) is not None:
        # (4a + b) // 8 is a // 2, and (4a + b) % 8 is 4(a % 2) + b, where 0 <= b < 4.
        base, high, low = digit
        quotient, remainder = _by_constant(high, divisor // base)
        return combine([(whole, 1), (quotient, 1)]), combine([(remainder, base), (low, 1)])
    quotient = _quotient(rest, const(divisor))
    remainder = rest if quotient is const(0) else rest % divisor
    inner = _lone_atom(rest, Ops.MOD)
    if inner is not None and split_multiples(inner[1], divisor)[1] is const(0):
        # (y % 8 + z) % 4 is (y + z) % 4.
        remainder = _by_constant(combine([(inner[0], 1), (inner[2], 1)]), divisor)[1]
    return combine([(whole, 1), (quotient, 1)]), remainder


def exact_part(x: UOp, divisor: UOp) -> UOp:
    """A q for which `x - divisor*q` has no term that the divisor's leading term divides."""
    leading, scale = max(affine(divisor).terms.items(), key=lambda term: len(factors(term[0])))
    parts = []
    for atom, k in affine(x).terms.items():
        remaining = factors(atom)
        for factor in factors(leading):
            if factor not in remaining:
                break
            remaining.remove(factor)
        else:
            if k % scale == 0:
                parts.append((monomial(remaining), k // scale))
    return combine(parts)


def _at_last_iteration(x: UOp) -> UOp:
    """An index that is at least `x`, in terms of the sizes of its ranges."""
    terms, constant = affine(x)
    parts = []
    for atom, k in terms.items():
        if k > 0 and all(bounds(factor)[0] >= 0 for factor in factors(atom)):
            last = [combine([(f.src[0], 1)], -1) if f.op is Ops.RANGE else f for f in factors(atom)]
            atom = functools.reduce(multiply, last)
        parts.append((atom, k))
    return combine(parts, constant)


def _is_below(x: UOp, limit: UOp) -> bool:
    """Whether `0 <= x < limit` wherever `x` is computed."""
    return bounds(x)[0] >= 0 and any(
        bounds(combine([(limit, 1), (most, -1)]))[0] > 0 for most in (x, _at_last_iteration(x))
    )


def divide(x: UOp, divisor: UOp) -> tuple[UOp, UOp]:
    """(x // divisor, x % divisor). A divisor of 0 gives (0, 0)."""
    if divisor.op is Ops.CONST:
        if divisor.arg >= 0:
            return _by_constant(x, divisor.arg) if divisor.arg else (const(0), const(0))
        quotient, remainder = _by_constant(combine([(x, -1)]), -divisor.arg)
        return quotient, combine([(remainder, -1)])
    whole = exact_part(x, divisor)
    rest = combine([(x, 1), (multiply(whole, divisor), -1)])
    if _is_below(rest, divisor):
        return whole, rest
    if x is const(0):
        return x, x
    quotient = _quotient(x, divisor) if bounds(divisor)[0] > 0 else x // divisor
    return quotient, x if quotient is const(0) else x % divisor


def recombine(x: UOp) -> UOp | None:
    """Put a quotient and its remainder together again: `4*(y // 4) + y % 4` is `y`."""
    terms = affine(x).terms
    for atom, k in terms.items():
        if atom.op is Ops.MOD and bounds(atom.src[1])[0] > 0:
            dividend, divisor = atom.src
            multiple = multiply(divide(dividend, divisor)[0], divisor)
            rounded = affine(multiple).terms.items()
            if rounded and all(terms.get(part) == k * j for part, j in rounded):
                return combine([(x, 1), (atom, -k), (multiple, -k), (dividend, k)])
    return None
