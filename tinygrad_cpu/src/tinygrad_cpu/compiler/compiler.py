"""The CPU's Compiler: its schedule, its renderer and LLVM, put together."""

from __future__ import annotations

from pathlib import Path

from tinycore.backend import (
    Compiler,
    Kernel,
    LinearKernel,
    LoopNest,
    Program,
    Split,
    compile_llvm,
    llvm_version,
    source_fingerprint,
)
from tinygrad_cpu.compiler.machines import Machine
from tinygrad_cpu.compiler.schedule import schedule_kernel
from tinygrad_cpu.compiler.splits import choose_split
from tinygrad_cpu.renderer import CPURenderer


class CPUCompiler(Compiler):
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.target = machine.target()
        self.fingerprint = f"{source_fingerprint(Path(__file__).parent.parent)} {llvm_version()}"

    def schedule(self, nest: LoopNest) -> None:
        schedule_kernel(nest, self.target)

    def split(self, kernel: Kernel, constants: frozenset[int]) -> Split | None:
        return choose_split(kernel, constants, self.target)

    def requirements(self) -> set[str]:
        return self.machine.requirements()

    def render(self, kernel: LinearKernel) -> str:
        machine = self.machine
        return CPURenderer(kernel, self.target, machine.calling_convention, machine.is_arm).render()

    def disassemble(self, program: Program) -> str:
        """LLVM's listing of the code that it generates from the program's source."""
        machine = self.machine
        return compile_llvm(
            program.source, machine.triple, machine.cpu, machine.features, assembly=True
        ).decode()

    def compile(self, source: str) -> bytes:
        return compile_llvm(source, self.machine.triple, self.machine.cpu, self.machine.features)
