"""The base of a GPU's compiler."""

from __future__ import annotations

from tinycore.backend.contract import Compiler
from tinycore.codegen.gpu.schedule import schedule_gpu, split_gpu
from tinycore.codegen.nest import LoopNest
from tinycore.codegen.splits import Split
from tinycore.schedule.kernel import Kernel


class GPUCompiler(Compiler):
    """Schedules for workgroups, by what `target` says. A subclass only renders and compiles."""

    def schedule(self, nest: LoopNest) -> None:
        schedule_gpu(nest, self.target)

    def split(self, kernel: Kernel, constants: frozenset[int]) -> Split | None:
        return split_gpu(kernel, self.target)
