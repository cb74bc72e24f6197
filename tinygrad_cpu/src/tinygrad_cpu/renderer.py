"""A kernel is `void kernel(int64 *arguments, int64 item, void *scratch)`.

Each argument takes 8 bytes: an address, an int64 or a float64. `item` counts through the grid.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinycore.backend import LinearKernel, LLVMRenderer, Ops, UOp, llvm_type, scratch_layout

ENTRY = "kernel"
_BFLOAT_DOTS = {
    False: ("llvm.x86.avx512bf16.dpbf16ps.512", 16),
    True: ("llvm.aarch64.neon.bfdot.v4f32.v8bf16", 4),
}
_PARAMETERS = "ptr %arguments, i64 %item, ptr %scratch"
_ATTRIBUTES = 'nounwind "no-builtins" "probe-stack"="inline-asm" "prefer-vector-width"="512"'


class CPURenderer(LLVMRenderer):
    def __init__(self, kernel: LinearKernel, calling_convention: str, arm: bool) -> None:
        super().__init__(kernel)
        self._calling_convention = calling_convention
        self._arm = arm
        self._scratch = scratch_layout(kernel).offsets

    def _read(self, position: int, kind: str) -> str:
        address = self.emit(f"getelementptr i64, ptr %arguments, i64 {position}")
        return self.emit(f"load {kind}, ptr {address}")

    def argument(self, node: UOp) -> str:
        if node.op is Ops.PARAM:
            return self._read(node.arg[0], "ptr")
        if node.op is Ops.SCRATCH:
            return self.emit(f"getelementptr i8, ptr %scratch, i64 {self._scratch[node.arg[0]]}")
        if node.op is Ops.RANGE:
            inner = self.kernel.grid[self.kernel.grid.index(node) + 1 :]
            quotient = self.emit(f"udiv i64 %item, {math.prod(x.src[0].arg for x in inner)}")
            return self.emit(f"urem i64 {quotient}, {node.src[0].arg}")
        names = [variable.arg[0] for variable in self.kernel.variables]
        wide, narrow = ("double", "fptrunc") if node.dtype.kind == "f" else ("i64", "trunc")
        value = self._read(self.kernel.buffer_count + names.index(node.arg[0]), wide)
        if node.dtype.bits == 64:
            return value
        return self.emit(f"{narrow} {wide} {value} to {llvm_type(node.dtype)}")

    def float_dot(self, a: str, b: str, total: str, lanes: int) -> str:
        """One register at a time: `vdpbf16ps`, or NEON's `bfdot`."""
        name, width = _BFLOAT_DOTS[self._arm]
        sums, pairs, whole = f"<{width} x float>", f"<{2 * width} x bfloat>", f"<{lanes} x float>"
        self.declare(f"declare {sums} @{name}({sums}, {pairs}, {pairs})")

        def shuffled(kind: str, first: str, second: str, picks: Sequence[int]) -> str:
            mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
            return self.emit(f"shufflevector {kind} {first}, {kind} {second}, {mask}")

        for at in range(0, lanes, width):
            operands = [f"{sums} {shuffled(whole, total, total, range(at, at + width))}"]
            for x in (a, b):
                bits = shuffled(f"<{2 * lanes} x i16>", x, x, range(2 * at, 2 * (at + width)))
                operands.append(
                    f"{pairs} {self.emit(f'bitcast <{2 * width} x i16> {bits} to {pairs}')}"
                )
            piece = self.emit(f"call {sums} @{name}({', '.join(operands)})")
            spread = shuffled(sums, piece, piece, [i % width for i in range(lanes)])
            total = shuffled(
                whole, total, spread, [i + lanes * (at <= i < at + width) for i in range(lanes)]
            )
        return total

    def function(self, body: str) -> str:
        return (
            f"; {self.kernel.name}\n"
            f"define {self._calling_convention} void @{ENTRY}({_PARAMETERS}) {_ATTRIBUTES} "
            f"{{\n{body}\n}}"
        )
