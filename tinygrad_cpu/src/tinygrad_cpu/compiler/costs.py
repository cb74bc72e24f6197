"""A rough model of the cycles that a loop nest takes, with each choice of vector axis."""

from __future__ import annotations

from functools import cached_property

from tinycore.backend import (
    TRANSCENDENTAL,
    Ops,
    RangeKind,
    Target,
    UOp,
    buffer_of,
    extent,
    kind_of,
    own_nodes,
    ranges_of,
    stride_of,
)

_NO_CYCLES = {
    Ops.CONST,
    Ops.PARAM,
    Ops.SCRATCH,
    Ops.AFTER,
    Ops.RANGE,
    Ops.END,
    Ops.GROUP,
    Ops.AFFINE,
}
_CYCLES = dict.fromkeys(TRANSCENDENTAL, 10.0) | {Ops.DIV: 4, Ops.SQRT: 5, Ops.LOAD: 1, Ops.STORE: 1}
_CYCLES |= dict.fromkeys([Ops.FOLD, Ops.RUNNING], 2)  # each step waits for the one before
_DIVISIONS = {Ops.FLOORDIV, Ops.MOD, Ops.TRUNCDIV, Ops.TRUNCMOD}
_HORIZONTAL_CYCLES = 8


def trips(node: UOp) -> int:
    """How often a node runs; for a fold, how many terms it takes in all."""
    return extent([*ranges_of(node), *(node.src[1:] if node.op is Ops.FOLD else ())])


class Profile:
    """What one loop nest does."""

    def __init__(self, root: UOp, target: Target) -> None:
        self.target = target
        self.nodes = [node for node in own_nodes(root) if node.op not in _NO_CYCLES]
        self.loops = root.src[1:] if root.op is Ops.END else ()
        self.outputs = [loop for loop in self.loops if kind_of(loop) is RangeKind.LOOP]
        self.folds = [node for node in self.nodes if node.op is Ops.FOLD]
        self.accesses = [node for node in self.nodes if node.op in (Ops.LOAD, Ops.STORE)]
        loops = [*self.outputs, *(loop for total in self.folds for loop in total.src[1:])]
        bounding = {x for loop in loops for x in ranges_of(loop) if x is not loop}
        self.can_be_lanes = [loop for loop in loops if loop not in bounding]
        self._trips = {node: trips(node) for node in self.nodes}

    @cached_property
    def register_lanes(self) -> int:
        """Elements in a register, of the widest type in use. Narrow floats are widened."""
        widths = [
            max(node.dtype.itemsize, 4 if node.dtype.kind == "f" else 1)
            for node in self.nodes
            if node.dtype.name != "index" and node.op is not Ops.STORE and ranges_of(node)
        ]
        widths += [node.src[2].dtype.itemsize for node in self.accesses if node.op is Ops.STORE]
        return max(self.target.vector_bytes // max(widths, default=4), 1)

    @cached_property
    def body_cycles(self) -> float:
        """Of one pass through all instructions: a measure of code size and of register pressure."""
        return sum(_CYCLES.get(node.op, 0.5) for node in self.nodes)

    @cached_property
    def traffic(self) -> int:
        """The bytes of the busiest access, if it is to a buffer rather than to scratch memory."""
        access = self.busiest_access()
        buffer = buffer_of(access.src[0])
        return (
            min(self._trips[access], buffer.arg[1])
            * buffer.dtype.itemsize
            * (buffer.op is Ops.PARAM)
        )

    def masks(self, loop: UOp) -> bool:
        """Whether some access is masked in some iterations of `loop`."""
        return any(loop in ranges_of(access.src[-1]) for access in self.accesses)

    def busiest_access(self) -> UOp:
        return max(self.accesses, key=lambda node: (self._trips[node], node.op is Ops.LOAD))

    def contiguous_across(self, access: UOp, axis: UOp) -> UOp | None:
        """For a strided load: another output loop with which it makes squares to transpose."""
        if (
            access.op is Ops.STORE
            or self.folds
            or stride_of(access.src[1], axis) in (None, -1, 0, 1, 2)
        ):
            return None
        if len(self.outputs) < len(self.loops):
            return None
        across = (x for x in self.can_be_lanes if stride_of(access.src[1], x) == 1)
        return next((x for x in across if extent([x]) >= 4 <= extent([axis])), None)

    @property
    def square_side(self) -> int:
        return min(self.register_lanes, 8)

    def cycles(self, axis: UOp | None) -> float:
        if axis is None:
            return sum(self._trips[node] * _CYCLES.get(node.op, 0.5) for node in self.nodes)
        size = extent([axis])
        share = -(-size // self.register_lanes) / size  # instructions for each element
        total = 0.0
        for node in self.nodes:
            cycles = _CYCLES.get(node.op, 0.5)
            closes = node.op is Ops.FOLD and axis in node.src[1:]
            if closes:
                total += _HORIZONTAL_CYCLES * extent(list(ranges_of(node)))
            if node.op in (Ops.LOAD, Ops.STORE) and axis in ranges_of(node):
                stride = stride_of(node.src[1], axis)
                if stride == 1 or (node.op is Ops.LOAD and stride in (-1, 0, 2)):
                    cycles = share * (1 if stride == 1 else 2)
                elif self.contiguous_across(node, axis) is not None:
                    cycles = share * 4
                else:
                    cycles = 1.25 if node.op is Ops.LOAD else 2.5
            elif (closes or axis in ranges_of(node)) and node.op not in _DIVISIONS:
                cycles *= share
            total += self._trips[node] * cycles
        return total

    def best_axis(self) -> UOp | None:
        """The innermost of equals wins; None if scalar code is best."""
        candidates = list(self.can_be_lanes)
        if any(node.op is Ops.RUNNING for node in self.nodes):
            # Scanning many rows in step makes as many streams, which evict each other's lines.
            stores = [node.src[1] for node in self.accesses if node.op is Ops.STORE]
            candidates = [x for x in candidates if all(stride_of(at, x) == 1 for at in stores)]
        return min([None, *reversed(candidates)], key=self.cycles)
