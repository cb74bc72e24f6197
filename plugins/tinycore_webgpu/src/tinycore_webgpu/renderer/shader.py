"""A kernel as a whole shader. A vector has a scalar name for each lane."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tinycore.backend import DeviceError, LinearKernel, Loop, Ops, UOp, buffer_of, extent
from tinycore_webgpu.interface import MAX_SCALARS, Binding, Interface
from tinycore_webgpu.limits import Limits
from tinycore_webgpu.renderer import expressions
from tinycore_webgpu.renderer.expressions import from_bits, literal, type_name
from tinycore_webgpu.renderer.loop_budget import ALARM, is_innermost, plan_loops
from tinycore_webgpu.renderer.memory import Memory

_NO_CODE = frozenset({Ops.PARAM, Ops.SHARED, Ops.SCRATCH, Ops.AFTER, Ops.PREFETCH})


class ShaderWriter:
    def __init__(self, kernel: LinearKernel, limits: Limits) -> None:
        self.kernel, self.limits = kernel, limits
        self.lines: list[str] = []
        self.depth = 1
        self.names = (f"v{number}" for number in itertools.count())
        self.values: dict[UOp, Sequence[str]] = {}
        self.sums: set[UOp] = set()
        """Carries and what is added onto them. A sum may be reordered, so these are not hidden."""
        accesses = defaultdict(list)
        for node in kernel.instructions():
            if node.op in (Ops.LOAD, Ops.STORE):
                accesses[self._key(node)].append(node)
        self.memories = {
            key: Memory(
                max((buffer_of(x.src[0]) for x in own), key=lambda x: x.arg[1]),
                own,
                limits.binding_bytes,
            )
            for key, own in sorted(accesses.items())
        }
        self.copies, self.has_alarm = plan_loops(kernel.body, limits.loop_steps)

    @staticmethod
    def _key(access: UOp) -> tuple[Ops, int]:
        buffer = buffer_of(access.src[0])
        return buffer.op, buffer.arg[0]

    def emit(self, *lines: str) -> None:
        self.lines += ["  " * self.depth + line for line in lines]

    def bind(self, expression: str) -> str:
        self.emit(f"let {(name := next(self.names))} = {expression};")
        return name

    def variable(self, node: UOp) -> str:
        place = 1 + [x.arg[0] for x in self.kernel.variables].index(node.arg[0])
        words = f"scalars[{place // 2}].{('xy', 'zw')[place % 2]}"
        return words if node.dtype.bits == 64 else from_bits(f"{words}.x", node.dtype)

    def compute(self, node: UOp, x: Sequence[str]) -> str:
        if all(src.op is Ops.CONST for src in node.src):  # WGSL refuses a constant that overflows
            x = list(map(self.bind, x))
        expression = expressions.elementwise(node, x)
        if node.dtype.kind != "f" or node.op not in expressions.ROUNDING:
            return expression
        addends = node.src if node.op is Ops.ADD else node.src[2:]
        if self.sums.isdisjoint(addends):
            return f"hide({expression})"
        self.sums.add(node)
        return expression

    def lanes(self, node: UOp) -> Sequence[str]:
        op, count = node.op, node.dtype.lanes
        if op is Ops.CONST:
            return [literal(node.arg, node.dtype)] * count
        if op is Ops.VARIABLE:
            return [self.bind(self.variable(node))]
        if op is Ops.LOAD:
            (position,), (mask,) = (self.values[src] for src in node.src[1:])
            lines, lanes = self.memories[self._key(node)].load(
                next(self.names), position, mask, count
            )
            self.emit(*lines)
            return list(map(self.bind, lanes))
        if op is Ops.RESULT:
            return list(map(self.bind, self.values[node.src[0]]))
        sources = [self.values[src] for src in node.src]
        if op in (Ops.PACK, Ops.SHUFFLE, Ops.BROADCAST):
            joined = [lane for source in sources for lane in source]
            return [joined[i] for i in node.arg or ()] or joined * (count // len(joined))
        return [self.bind(self.compute(node, x)) for x in zip(*sources)]

    def store(self, node: UOp) -> None:
        (position,), values, (mask,) = (self.values[src] for src in node.src[1:])
        lines = self.memories[self._key(node)].store(position, values)
        self.emit(*(lines if mask == "true" else [f"if ({mask}) {{ {' '.join(lines)} }}"]))

    def loop(self, loop: Loop) -> None:
        (size,), counter = self.values[loop.range.src[0]], next(self.names)
        carried: list[str] = []
        for carry, _ in loop.updates:
            own = list(itertools.islice(self.names, carry.dtype.lanes))
            for name, start in zip(own, self.values[carry.src[0]]):
                self.emit(f"var {name}: {type_name(carry.dtype)} = {start};")
            self.values[carry] = own
            self.sums.add(carry)
            carried += own
        self.values[loop.range] = [counter]
        self.emit(f"for (var {counter} = 0i; {counter} < {size}; {counter}++) {{")
        self.depth += 1
        for copy in range(
            min(self.copies, max(extent([loop.range]), 1)) if is_innermost(loop) else 1
        ):
            if copy:
                self.emit(f"{counter}++;", f"if ({counter} >= {size}) {{ break; }}")
            self.block(loop.body)
            # All change at once, and one's next value may be another.
            lanes = (lane for _, new in loop.updates for lane in self.values[new])
            following = [self.bind(lane) if lane in carried else lane for lane in lanes]
            self.emit(*(f"{name} = {new};" for name, new in zip(carried, following)))
        self.depth -= 1
        self.emit("}")

    def block(self, items: Iterable[UOp | Loop]) -> None:
        for item in items:
            if isinstance(item, Loop):
                self.loop(item)
            elif item.op is Ops.STORE:
                self.store(item)
            elif item.op is Ops.BARRIER:
                self.emit("workgroupBarrier();")
            elif item.op not in _NO_CODE:
                self.values[item] = self.lanes(item)

    def declarations(self) -> list[str]:
        kernel, lines = self.kernel, []
        bindings: list[Binding] = []
        for memory in self.memories.values():
            lines += memory.declarations(len(bindings))
            bindings += memory.bindings()
        if self.has_alarm:
            lines.append(
                f"@group(0) @binding({len(bindings)}) var<storage, read_write> alarm: u32;"
            )
        if len(bindings) + self.has_alarm > self.limits.storage_buffers:
            raise DeviceError(
                f"WEBGPU cannot run {kernel.name}: its tensors take {len(bindings)} bindings of "
                f"{self.limits.binding_bytes >> 20} MiB, and the adapter has "
                f"{self.limits.storage_buffers - self.has_alarm}; work on smaller pieces"
            )
        if len(kernel.variables) > MAX_SCALARS:
            raise DeviceError(f"WEBGPU cannot give {kernel.name} more than {MAX_SCALARS} scalars")
        rows = len(kernel.variables) // 2 + 1
        return [
            Interface(tuple(bindings), self.has_alarm).comment(),
            f"@group(1) @binding(0) var<uniform> scalars: array<vec4<u32>, {rows}>;",
            "var<private> zero: u32;",
            *lines,
        ]

    def write(self) -> str:
        kernel = self.kernel
        self.emit("zero = scalars[0].x;")
        for vector, loops in (("group", kernel.grid), ("item", kernel.workgroup)):
            for loop, axis in zip(loops, "xyz"):
                self.values[loop] = [self.bind(f"i32({vector}.{axis})")]
        self.block(kernel.body)
        self.emit(*ALARM.splitlines() * self.has_alarm)
        sizes = ", ".join(str(loop.src[0].arg) for loop in kernel.workgroup) or "1"
        head = [
            expressions.HELPERS,
            f"@compute @workgroup_size({sizes})",
            "fn main(@builtin(workgroup_id) group: vec3<u32>, "
            "@builtin(local_invocation_id) item: vec3<u32>) {",
        ]
        return "\n".join([*self.declarations(), *head, *self.lines, "}\n"])
