"""Shows the difference between two graphs of a unit, as a listing or laid out by Graphviz."""

from __future__ import annotations

import re
import threading
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import pygraphviz

Node = tuple[str, str, list[int], str]
MOST_DRAWN = 250
_CONTEXT = 2  # levels of unchanged nodes to draw under a match
_CHARACTER, _PADDING, _LINE, _LONGEST = 7.3, 20, 16, 44  # pixels, as style.css sets the type
_INLINE = ("CONST", "VARIABLE")
_graphviz = threading.Lock()  # it has global state


class Difference:
    """`side` is "before" or "after" for one graph of a pass, and "both" for a match."""

    def __init__(self, nodes: Sequence[Node], before: int, after: int, side: str) -> None:
        self._nodes, self._side = nodes, side
        old, new = self._under(before), self._under(after)
        self._roots = {"before": [before], "after": [after], "both": [before, after]}[side]
        self._shown = {"before": old, "after": new, "both": old | new}[side]
        self._beside = None
        if side == "both":
            self._marks = dict.fromkeys(old - new, "removed") | dict.fromkeys(new - old, "added")
            # The result of a rule may be a part of what it matched, and then lies above it.
            self._beside = None if after in old or before in new else (before, after)
        else:
            self._marks = self._changed(old - new, new - old, "removed")
            self._marks |= self._changed(new - old, old - new, "added")

    def _under(self, root: int) -> set[int]:
        seen, stack = {root}, [root]
        while stack:
            fresh = set(self._nodes[stack.pop()][2]) - seen
            seen |= fresh
            stack += fresh
        return seen

    def _changed(self, own: set[int], others: set[int], mark: str) -> dict[int, str]:
        """All above a change is a new node too, so only those with no look-alike are marked."""
        alike, marks = Counter(map(self._label, others)), {}
        for number in sorted(own, reverse=True):
            alike[label := self._label(number)] -= 1
            if alike[label] < 0:
                marks[number] = mark
        return marks

    def _inline(self, number: int) -> str | None:
        op, _, _, arg = self._nodes[number]
        if op == "RANGE":
            return "r" + arg.strip("(").partition(",")[0]
        if op == "VARIABLE":
            return arg.strip("(").partition(",")[0].strip("'")
        return arg if op == "CONST" else None

    def _operands(self, number: int, names: Sequence[str]) -> str:
        op, _, sources, arg = self._nodes[number]
        if op == "AFFINE" and len(factors := re.findall(r"-?\d+", arg)) == len(sources) + 1:
            terms = [x if k == "1" else f"{k}*{x}" for k, x in zip(factors, names)]
            text = " + ".join(terms + factors[-1:] * (factors[-1] != "0"))
            return text.replace("+ -1*", "- ").replace("+ -", "- ")
        if op == "RANGE":
            return f"{self._inline(number)} < {names[0]}, {arg.strip(')').rpartition(' ')[2]}"
        return "; ".join(filter(None, [", ".join(names) * (set(names) != {"·"}), arg]))

    def _label(self, number: int) -> tuple[str, str, str]:
        op, dtype, sources, _ = self._nodes[number]
        operands = self._operands(number, [self._inline(x) or "·" for x in sources])
        return op, "" if dtype == "void" else dtype, operands

    def _edges(self, number: int) -> list[int]:
        """Scalars stand in their readers, and a range hangs only on the node that closes it."""
        op, _, sources, _ = self._nodes[number]
        hidden = _INLINE if op in ("END", "FOLD") else (*_INLINE, "RANGE")
        return [x for x in dict.fromkeys(sources) if self._nodes[x][0] not in hidden]

    def _tag(self, number: int) -> str:
        is_root = self._side == "both" and number in self._roots
        return ("matched", "result")[self._roots.index(number)] if is_root else ""

    def listing(self) -> list[dict[str, Any]]:
        lines = []
        for number in sorted(self._shown):
            op, dtype, _ = self._label(number)
            if op != "CONST" or number in self._roots:
                names = [self._inline(x) or f"%{x}" for x in self._nodes[number][2]]
                text = " ".join(filter(None, [op, dtype, self._operands(number, names)]))
                lines.append({"text": f"%{number} = {text}", "mark": self._marks.get(number, "")})
        return lines

    def _nearest(self, focus: int | None) -> list[int]:
        roots = self._roots if focus not in self._shown else [focus]
        is_cut = self._side == "both" and focus is None
        unchanged = dict.fromkeys(roots, 0)  # how many such nodes lie between each and a change
        queue = deque(unchanged)
        while queue:
            number = queue.popleft()
            depth = 0 if number in self._marks else unchanged[number] + 1
            for source in () if is_cut and depth > _CONTEXT else self._edges(number):
                if source not in unchanged and len(unchanged) < MOST_DRAWN:
                    unchanged[source] = depth
                    queue.append(source)
        return sorted(unchanged)

    def drawing(self, focus: int | None = None) -> dict[str, Any]:
        """The nodes nearest to the root, or to `focus`, and the edges between them, in pixels."""
        boxes: dict[int, dict[str, Any]] = {}
        for number in self._nearest(focus):
            op, dtype, operands = self._label(number)
            short = operands if len(operands) <= _LONGEST else operands[: _LONGEST - 1] + "…"
            boxes[number] = {
                "id": number,
                "op": op,
                "dtype": dtype,
                "operands": short,
                "title": f"%{number} = {op} {dtype} {operands}",
                "mark": self._marks.get(number, ""),
                "tag": self._tag(number),
                "width": _PADDING + _CHARACTER * max(len(op) + 1 + len(dtype), len(short)),
                "height": 12 + _LINE * (1 + bool(short)),
            }
        for number, box in boxes.items():
            box["cut"] = any(source not in boxes for source in self._edges(number))
        edges = [(x, number) for number in boxes for x in self._edges(number) if x in boxes]
        total = sum(self._nodes[number][0] not in _INLINE for number in self._shown)
        return {**_lay_out(boxes, edges, self._beside), "total": total}


def _lay_out(
    boxes: dict[int, dict[str, Any]], edges: list[tuple[int, int]], beside: tuple[int, int] | None
) -> dict[str, Any]:
    """Graphviz is given numbers only, so no text of a trace is ever read as DOT."""
    lines = ["nodesep=0.22; ranksep=0.3; nslimit=4; mclimit=0.5; edge [arrowhead=none]"]
    lines.append('node [shape=box, fixedsize=true, label=""]')
    for number, box in boxes.items():
        lines.append(f"{number:d} [width={box['width'] / 72:.3f}, height={box['height'] / 72:.3f}]")
    lines += [f"{source:d} -> {reader:d}" for source, reader in edges]
    if beside is not None and boxes.keys() >= set(beside):
        lines.append("{{rank=sink; {:d} -> {:d} [minlen=3]}}".format(*beside))
    with _graphviz:
        graph = pygraphviz.AGraph(string="digraph {" + ";\n".join(lines) + "}")
        plain = graph.draw(format="plain", prog="dot").decode()
        graph.close()
    (_, _, *size), *rows = map(str.split, plain.replace("\\\n", "").splitlines())
    width, height = (72 * float(x) for x in size)

    def points(fields: Sequence[str]) -> list[tuple[float, float]]:
        pairs = zip(map(float, fields[::2]), map(float, fields[1::2]))
        return [(round(72 * x, 1), round(height - 72 * y, 1)) for x, y in pairs]

    curves = []
    for kind, *fields in rows:
        if kind == "node":
            boxes[int(fields[0])] |= dict(zip("xy", points(fields[1:3])[0]))
        elif kind == "edge":
            spline = points(fields[3 : 3 + 2 * int(fields[2])])
            ends = int(fields[0]), int(fields[1])
            curves.append(
                {"from": ends[0], "to": ends[1], "points": spline, "becomes": ends == beside}
            )
    return {"width": width, "height": height, "nodes": list(boxes.values()), "edges": curves}
