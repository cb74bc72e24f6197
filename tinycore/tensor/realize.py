"""Gives Values their buffers: finds what must run, runs it, and keeps older versions readable."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

from tinycore.ir.graph import substitute, toposort
from tinycore.ir.ops import Ops
from tinycore.ir.shape import shape_of
from tinycore.ir.uop import UOp, const
from tinycore.runtime.buffer import Buffer, ShardedBuffer
from tinycore.runtime.group_commands import GroupCommands
from tinycore.runtime.placement import Layout
from tinycore.schedule.commands import Move
from tinycore.schedule.fusion import stored_as
from tinycore.symbolic.sizes import capacity, max_shape
from tinycore.tensor.plans import FlatGraph, plan_for
from tinycore.tensor.sharding.layouts import layout_of
from tinycore.tensor.trace import Ran, RanOnGroup, ScalarSource, Transferred, recorder, untraced
from tinycore.tensor.value import Value

_MAX_RECOMPUTED = 32  # Values that were computed before, from which on held tensors get buffers
_SMALL = 1 << 22  # elements; a larger lazy tensor may be an expansion that was never meant to exist


def scalar_value(source: ScalarSource) -> int | float:
    return source.src[1].arg if isinstance(source, UOp) else source


def _new_buffer(value: Value, layout: Layout) -> Buffer:
    if isinstance(value.device, tuple):
        return ShardedBuffer(value.device, (*max_shape(value.shape), value.dtype.itemsize), layout)
    return Buffer(value.device, capacity(value.shape) * value.dtype.itemsize)


def copy_of(source: Buffer, copy: Buffer | None = None) -> Buffer:
    """Fill the new buffer `copy`, which by default is one like `source`."""
    copy = copy or source.maker()
    device = copy.device
    copy.copy_from(source)
    if (trace := recorder()) is not None and source.nbytes:
        trace.note_outputs([copy])
        if device == source.device and not isinstance(device, tuple):
            trace.events.append(
                Ran(device, [Move((0, 1), copy.nbytes)], [copy.serial, source.serial], {}, [])
            )
        else:
            trace.events.append(Transferred((copy.serial, source.serial)))
    return copy


def preserve(old: weakref.ref[Value]) -> None:
    """Before a buffer is overwritten: if anything still refers to the version in it, copy that."""
    value = old()
    if value is not None and value.buffer is not None:
        value.buffer = copy_of(value.buffer)


def make_writable(value: Value) -> None:
    """Give `value` a buffer that it shares with nothing."""
    if value.buffer is None or value.buffer.readonly:
        with untraced():
            realize([value])
            if value.buffer is not None and value.buffer.readonly:
                value.buffer = copy_of(value.buffer)


def _seen_through_reshapes(value: Value) -> Value:
    """The Value that has the same bytes as `value` and is nearest to having a buffer."""
    while value.buffer is None and value.definition is not None:
        below = stored_as(value.definition)
        while below.op is Ops.DETACH:
            below = stored_as(below.src[0])
        if below.op is not Ops.VALUE:
            break
        value = below.arg
    return value


def materialized(value: Value) -> Value:
    """A Value that can have a buffer, with the bytes of `value`."""
    while value.is_view and value.definition is not None:
        below = stored_as(value.definition)
        value = below.arg if below.op is Ops.VALUE else Value.of(value.node, value.device)
    return value


class _Walk:
    """The lazy graph under some Values of one device."""

    def __init__(self, values: Iterable[Value]) -> None:
        trace = recorder()
        self.captured_from = trace.first_serial if trace is not None else 0
        self.results = dict.fromkeys(values)
        self.wanted: list[Value] = []
        self.blockers: list[Value] = []
        self._queue = [value.node for value in self.results]
        self._lazy: list[Value] = []
        self.nodes = toposort(self._queue, self._sources)  # the queue grows as it is walked
        if not self.blockers:
            self._stop_recomputing()

    def _stop_recomputing(self) -> None:
        """In `for ...: x = f(x); print(x.sum().item())`, the graph of `x` would only grow."""
        if sum(value.was_computed for value in self._lazy) >= _MAX_RECOMPUTED:
            stored = [x.arg for x in self.nodes if x.op is Ops.VALUE and x.arg.buffer is not None]
            most = max([_SMALL, *(capacity(value.shape) for value in [*stored, *self.results])])
            for value in self.wanted:
                if value.is_current and capacity(value.shape) <= most:
                    self.results[value] = None
        for value in self._lazy:
            value.was_computed = True

    def _include(self, value: Value | None, device: str) -> None:
        if value is not None and value.buffer is None and not value.is_view:
            if value not in self.results and value.device == device:
                self.results[value] = None
                self._queue.append(value.node)

    def _sources(self, node: UOp) -> Sequence[UOp]:
        if node.op is not Ops.VALUE:
            return () if node.op is Ops.BIND else node.src
        value: Value = node.arg
        if value.buffer is not None or value.definition is None:
            return [size for size in value.shape if isinstance(size, UOp)]
        if value.is_view:
            return (value.definition,)
        if value.definition.op is Ops.COPY or value.serial < self.captured_from:
            self.blockers.append(value)
            return ()
        # A pending write must land in its tensor's buffer now, or it would be computed twice.
        if value.home is not None and (tensor := value.tensor) is not None:
            self._include(tensor._value, value.device)
        if value.companion is not None:
            self._include(value.companion(), value.device)
        if value.tracked or value.is_current:
            self.wanted.append(value)
        self._lazy.append(value)
        return (value.definition,)


class _Job:
    """A plan with its buffers. It holds only weak references to the versions that it overwrites."""

    def __init__(self, walk: _Walk) -> None:
        results = list(walk.results)
        wanted = [value for value in walk.wanted if value not in walk.results]
        flat = FlatGraph(walk.nodes)
        self.device = results[0].device
        self.buffers = [value.buffer for value in flat.inputs if value.buffer is not None]
        self.input_count = len(self.buffers)
        slots = {buffer: slot for slot, buffer in enumerate(self.buffers)}
        self.overwritten: dict[int, weakref.ref[Value]] = {}
        destinations, made = [], list[Value]()
        for value in results:
            if value.home in slots and value.is_current:
                destinations.append(slots[value.home])
                self.overwritten[destinations[-1]] = weakref.ref(flat.inputs[destinations[-1]])
            else:
                destinations.append(self.input_count + len(made))
                made.append(value)
        roots = [flat.number[value.node] for value in results + wanted]
        self.plan, self.scalars = plan_for(self.device, flat, roots, tuple(destinations))
        kept = [wanted[i] for i in self.plan.kept]
        group = self.plan.commands if isinstance(self.plan.commands, GroupCommands) else None
        for slot, value in enumerate(made + kept, self.input_count):
            self.buffers.append(_new_buffer(value, group.layouts[slot] if group else None))
        self.outputs = dict(zip(results, (self.buffers[slot] for slot in destinations)))
        self.outputs.update(zip(kept, self.buffers[self.input_count + len(made) :]))
        self.inputs = [weakref.ref(value) for value in flat.inputs]
        if (trace := recorder()) is not None:
            trace.note_inputs(flat.inputs)
            trace.note_slices(walk.nodes)
            trace.note_outputs(list(self.outputs.values()))

    def _launch(self) -> None:
        self.plan.commands.run(self.buffers, list(map(scalar_value, self.scalars)))
        if (trace := recorder()) is not None:
            steps, temporaries, _ = self.plan.schedule
            serials = [buffer.serial for buffer in self.buffers]
            if isinstance(self.plan.commands, GroupCommands):
                trace.events.append(RanOnGroup(self.plan.commands, serials, self.scalars))
            else:
                trace.events.append(Ran(self.device, steps, serials, temporaries, self.scalars))

    def _settle(self) -> None:
        for value, buffer in self.outputs.items():
            value.settle(buffer)

    def run(self) -> None:
        if not self.overwritten:
            self._launch()
            return self._settle()
        # Settling drops the definitions. An old version that outlives that has other readers.
        self._settle()
        try:
            for old in self.overwritten.values():
                preserve(old)
            self._launch()
        except MemoryError:
            self._undo()
            raise

    def _undo(self) -> None:
        """Make the outputs lazy again, from the plan's copy of their graph."""
        plan = self.plan
        back = {
            x: s if isinstance(s, UOp) else const(s, x.dtype)
            for x, s in zip(plan.variables, self.scalars)
        }
        for node in (node for node in toposort(plan.sink) if node.op is Ops.PARAM):
            slot, shape = node.arg[0], shape_of(substitute(node, back))
            value = self.inputs[slot]() or Value(shape, node.dtype, self.device)
            value.buffer, back[node] = self.buffers[slot], value.node
        count = len(plan.sink.arg)
        roots = [*plan.sink.src[:count], *(plan.sink.src[count + i] for i in plan.kept)]
        for (value, buffer), root in zip(self.outputs.items(), roots):
            value.buffer, value.home = (
                None,
                buffer if buffer in self.buffers[: self.input_count] else None,
            )
            if value.definition is None:
                value.definition = substitute(root, back)


def _advance(values: list[Value]) -> list[Value]:
    """Realize `values`, all lazy and of one device; or return what has to be realized before."""
    walk = _Walk(values)
    if blockers := walk.blockers:
        early = [value for value in blockers if value.serial < walk.captured_from]
        if early:
            del walk
            with untraced():  # it was pending before the capture began
                realize(early)
            return []
        return [source for value in blockers for source in _transfer(value)]
    job = _Job(walk)
    del walk
    job.run()
    return []


def _transfer(value: Value) -> list[Value]:
    """Do a COPY between devices, or return its source if that is still lazy."""
    assert value.definition is not None
    source = value.definition.src[0].arg
    if source.buffer is None:
        return [source]
    if (trace := recorder()) is not None:
        trace.note_inputs([source])
    layout = layout_of(value) if isinstance(value.device, tuple) else None
    value.settle(copy_of(source.buffer, _new_buffer(value, layout)))
    return []


def _share_if_constant(value: Value) -> None:
    buffer = _seen_through_reshapes(value).buffer
    is_constant = buffer is not None and buffer.readonly and not buffer.is_shared
    if buffer is not None and is_constant and value.home is None and recorder() is None:
        value.settle(buffer)


def realize(values: Iterable[Value]) -> None:
    """Compute `values` together. None may be a view."""
    stack = [list(values)]
    for value in stack[0]:
        if value.buffer is None:
            _share_if_constant(value)
    while stack:
        lazy = [value for value in stack[-1] if value.buffer is None]
        if not lazy:
            stack.pop()
        elif first := _advance([value for value in lazy if value.device == lazy[0].device]):
            stack.append(first)
