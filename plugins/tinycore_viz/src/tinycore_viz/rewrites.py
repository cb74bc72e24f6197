"""Collects passes and the matches in them, and writes those of each kernel or schedule together.

Graphs are turned into text only then, so that the times of the passes do not include it.
"""

from __future__ import annotations

import inspect
import textwrap
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from tinycore.backend import Compiler, Disassembles, Kernel, Program, UOp, hookimpl, toposort


class _Match(NamedTuple):
    function: Callable[..., Any]
    before: UOp
    after: UOp
    start: float
    seconds: float


class _Pass(NamedTuple):
    level: str
    name: str
    before: UOp | None
    after: UOp | str | None
    start: float
    seconds: float
    matches: list[_Match]


class _Pending(threading.local):
    def __init__(self) -> None:
        self.matches: list[_Match] = []
        self.passes: list[_Pass] = []


class _Nodes:
    """A table of (op, dtype, sources, arg), in which sources come first."""

    def __init__(self) -> None:
        self.rows: list[tuple[str, str, list[int], str]] = []
        self._numbers: dict[UOp, int] = {}

    def number(self, root: object) -> int | None:
        if not isinstance(root, UOp):
            return None
        numbers = self._numbers
        for node in toposort(root, lambda x: () if x in numbers else x.src):
            if node not in numbers:
                numbers[node] = len(self.rows)
                arg = "" if node.arg is None else repr(node.arg)[:200]
                self.rows.append(
                    (node.op.name, node.dtype.name, [numbers[x] for x in node.src], arg)
                )
        return numbers[root]


def _rule_source(function: Callable[..., Any]) -> dict[str, object]:
    name = getattr(function, "__name__", type(function).__name__)
    try:
        lines, line = inspect.getsourcelines(function)
        file = inspect.getsourcefile(inspect.unwrap(function)) or ""
    except (OSError, TypeError):
        lines, line, file = [], 0, ""
    return {"name": name, "file": file, "line": line, "source": textwrap.dedent("".join(lines))}


def _disassembly(compiler: Compiler, program: Program) -> str | None:
    if not isinstance(compiler, Disassembles):
        return None
    try:
        return compiler.disassemble(program)
    except Exception as error:  # such as a missing tool, which must not end the user's program
        return f"The disassembler failed: {error}"


class RewriteLog:
    def __init__(self, write: Callable[[Any], None]) -> None:
        self._write = write
        self._pending = _Pending()
        self._rules: dict[Callable[..., Any], int] = {}
        self._lock = threading.Lock()
        self._made_by: dict[UOp, list[_Pass]] = {}
        """For a kernel's graph, the passes that led to it from tensors."""

    @hookimpl
    def tinycore_on_rewrite(
        self, name: str, rule: Any, before: UOp, after: UOp, start: float, end: float
    ) -> None:
        self._pending.matches.append(_Match(rule.function, before, after, start, end - start))

    def note_pass(
        self,
        level: str,
        name: str,
        before: UOp | None,
        after: UOp | str | None,
        start: float,
        end: float,
    ) -> None:
        matches = [match for match in self._pending.matches if match.start >= start]
        self._pending.matches.clear()
        done = _Pass(level, name, before, after, start, end - start, matches)
        calls, seconds = Counter[int](), dict[int, float]()
        for match in matches:
            calls[rule := self._rule(match.function)] += 1
            seconds[rule] = seconds.get(rule, 0.0) + match.seconds
        if matches:
            self._write(("matched", [(rule, calls[rule], seconds[rule]) for rule in calls]))
        if level != "kernel":
            self._pending.passes.append(done)
        elif before is not None and isinstance(after, UOp):
            earlier = [] if name == "rangeify" else self._made_by.get(before, [])
            self._made_by[after] = [*earlier, done]

    def _rule(self, function: Callable[..., Any]) -> int:
        with self._lock:
            if function not in self._rules:
                self._rules[function] = len(self._rules)
                self._write(("rule", self._rules[function], _rule_source(function)))
            return self._rules[function]

    def _take(self, level: str, start: float) -> list[_Pass]:
        passes, self._pending.passes = self._pending.passes, []
        return [x for x in passes if x.level == level and x.start >= start]

    def write_schedule(self, number: int, start: float) -> None:
        self._write_unit(number, self._take("tensor", start), {})

    def write_kernel(
        self, number: int, compiler: Compiler, kernel: Kernel, program: Program, start: float
    ) -> None:
        # A search lowers the kernel many times. The attempt that made this source won.
        attempt: list[_Pass] = []
        for done in self._take("program", start):
            attempt.append(done)
            if done.name == "compile":
                if any(x.after == program.source for x in attempt):
                    break
                attempt = []
        passes = [*self._made_by.get(kernel.graph, []), *attempt]
        self._write_unit(number, passes, {"disassembly": _disassembly(compiler, program)})

    def _write_unit(self, number: int, passes: list[_Pass], more: dict[str, object]) -> None:
        nodes = _Nodes()
        described = [
            {
                "name": done.name,
                "seconds": done.seconds,
                "before": nodes.number(done.before),
                "after": nodes.number(done.after),
                "matches": [
                    (
                        self._rule(x.function),
                        nodes.number(x.before),
                        nodes.number(x.after),
                        x.seconds,
                    )
                    for x in done.matches
                ],
            }
            for done in passes
        ]
        rules = [self._rule(match.function) for done in passes for match in done.matches]
        self._write(("rewritten", number, len(rules), sorted(set(rules))))
        self._write(("detail", number, {"passes": described, "nodes": nodes.rows, **more}))
