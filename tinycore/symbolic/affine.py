"""The canonical form of an index: a constant plus whole multiples of atoms.

An atom is any index node that is not itself a sum: a range, a variable, a quotient, a product of
atoms. Equal sums become the same node, whatever order they were built in.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from tinycore.ir.dtype import index
from tinycore.ir.graph import analysis
from tinycore.ir.ops import Ops
from tinycore.ir.uop import Size, UOp, const


class Affine(NamedTuple):
    terms: dict[UOp, int]
    constant: int = 0


@analysis()
def sort_key(node: UOp) -> tuple[int, int, int]:
    """An order of nodes that depends on their structure alone, so is the same in every process.

    A Variable's bound value only breaks ties, or another value would give another kernel.
    """
    if node.op is Ops.RANGE:
        return 0, node.arg[0], 0
    own, keys = zlib.crc32(f"{node.op}{node.arg!r}".encode()), list(map(sort_key, node.src))
    if node.op is Ops.BIND:
        return 1, keys[0][1], node.src[1].arg
    return 1, hash((own, *[key[:2] for key in keys])), hash(tuple([key[2] for key in keys]))


def affine(x: Size) -> Affine:
    """The parts of a canonical index. The caller may change the returned terms."""
    if not isinstance(x, UOp):
        return Affine({}, x)
    if x.op is Ops.AFFINE:
        return Affine(dict(zip(x.src, x.arg[0])), x.arg[1])
    return Affine({}, x.arg) if x.op is Ops.CONST else Affine({x: 1})


def build(terms: dict[UOp, int], constant: int = 0) -> UOp:
    atoms = sorted((atom for atom, k in terms.items() if k), key=sort_key)
    if not atoms:
        return const(constant)
    if len(atoms) == 1 and constant == 0 and terms[atoms[0]] == 1:
        return atoms[0]
    return UOp(Ops.AFFINE, index, tuple(atoms), (tuple([terms[atom] for atom in atoms]), constant))


def combine(parts: Iterable[tuple[Size, int]], constant: int = 0) -> UOp:
    """The sum of each canonical index times its whole number."""
    terms: dict[UOp, int] = {}
    for part, factor in parts:
        inner = affine(part)
        constant += factor * inner.constant
        for atom, k in inner.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * k
    return build(terms, constant)


def factors(atom: UOp) -> list[UOp]:
    """The atoms whose product is `atom`."""
    found = []
    while atom.op is Ops.MUL:
        found.append(atom.src[1])
        atom = atom.src[0]
    return [*found, atom]


def monomial(atoms: Iterable[UOp]) -> UOp:
    ordered = sorted(atoms, key=sort_key)
    return functools.reduce(lambda a, b: a * b, ordered) if ordered else const(1)


def multiply(a: UOp, b: UOp) -> UOp:
    """The product, multiplied out: `(x + 1) * (y + 2)` is `x*y + 2*x + y + 2`."""
    left, right = affine(a), affine(b)
    parts: list[tuple[Size, int]] = [(a, right.constant), (build(right.terms), left.constant)]
    for x, j in left.terms.items():
        parts += [(monomial(factors(x) + factors(y)), j * k) for y, k in right.terms.items()]
    return combine(parts)
