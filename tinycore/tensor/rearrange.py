"""einops formulas, such as `b (h d) ... -> b h d ...`, as a reshape, a permute and a reshape."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tinycore.ir.shape import Shape, permute, reshape, shape_of
from tinycore.ir.uop import Size, UOp
from tinycore.symbolic.sizes import canonical, product
from tinycore.tensor.arguments import ShapeError

_ELLIPSIS = "..."
Groups = list[list[str]]


def _parse(side: str, formula: str) -> list[list[str] | str]:
    """The names of each axis. An ellipsis outside parentheses is not in a list."""
    axes: list[list[str] | str] = []
    group: list[str] | None = None
    for token in re.findall(r"\.\.\.|\w+|\S", side.replace("…", _ELLIPSIS)):
        if token == "(" and group is None:
            group = []
        elif token == ")" and group is not None:
            axes.append(group)
            group = None
        elif token.isidentifier() or token in (_ELLIPSIS, "1"):
            names = [] if token == "1" else [token]
            if group is not None:
                group += names
            else:
                axes.append(token if token == _ELLIPSIS else names)
        else:
            raise ShapeError(f"unexpected {token!r} in the formula {formula!r}")
    if group is not None:
        raise ShapeError(f"a parenthesis is left open in the formula {formula!r}")
    return axes


def _spelled_out(axes: list[list[str] | str], hidden: list[str]) -> Groups:
    """With the names `hidden` in place of the ellipsis."""
    groups: Groups = []
    for axis in axes:
        if isinstance(axis, str):
            groups += [[name] for name in hidden]
        else:
            groups.append([x for name in axis for x in (hidden if name == _ELLIPSIS else [name])])
    return groups


def _names(axes: list[list[str] | str]) -> list[str]:
    return sorted(name for axis in axes for name in ([axis] if isinstance(axis, str) else axis))


def _solve(
    groups: Groups, shape: Shape, given: Mapping[str, Size], formula: str
) -> dict[str, Size]:
    sizes = dict(given)
    for group, size in zip(groups, shape):
        unknown = [name for name in group if name not in sizes]
        if len(unknown) > 1:
            raise ShapeError(f"{formula!r} needs the sizes of all but one of {', '.join(unknown)}")
        known = product(sizes[name] for name in group if name in sizes)
        if unknown and known != 0:
            sizes[unknown[0]] = canonical(size // known)
        if (unknown and known == 0) or product(sizes[name] for name in group) != size:
            raise ShapeError(f"{formula!r} with the sizes {given} does not fit the shape {shape}")
    return sizes


def rearranged(node: UOp, formula: str, given: Mapping[str, Size]) -> UOp:
    shape = shape_of(node)
    if formula.count("->") != 1:
        raise ShapeError(f"the formula {formula!r} needs exactly one '->'")
    left, right = (_parse(side, formula) for side in formula.split("->"))
    names = _names(left)
    if names != _names(right) or len(set(names)) != len(names):
        raise ShapeError(f"each name must be once on each side of the formula {formula!r}")
    if unused := sorted(set(given) - set(names)):
        raise ShapeError(f"the formula {formula!r} has no axis {', '.join(unused)}")
    if _ELLIPSIS in names and _ELLIPSIS not in left:
        raise ShapeError(f"on the left of {formula!r} an ellipsis cannot be in parentheses")
    hidden = [f".{axis}" for axis in range(len(shape) - len(left) + 1)]
    before, after = _spelled_out(left, hidden), _spelled_out(right, hidden)
    if len(before) != len(shape):
        raise ShapeError(f"the formula {formula!r} does not fit the shape {shape}")
    sizes = _solve(before, shape, given, formula)
    order = [name for group in before for name in group]
    node = reshape(node, [sizes[name] for name in order])
    node = permute(node, [order.index(name) for group in after for name in group])
    return reshape(node, [product(sizes[name] for name in group) for group in after])
