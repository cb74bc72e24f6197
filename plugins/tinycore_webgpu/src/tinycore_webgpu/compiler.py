"""The Compiler: the core's GPU schedule, and WGSL. The driver compiles that when it is loaded."""

from __future__ import annotations

from pathlib import Path

from tinycore.backend import GPUCompiler, LinearKernel, source_fingerprint
from tinycore_webgpu.limits import Limits
from tinycore_webgpu.renderer.shader import ShaderWriter


class WGSLCompiler(GPUCompiler):
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.target = limits.target()
        self.fingerprint = source_fingerprint(Path(__file__).parent)

    def render(self, kernel: LinearKernel) -> str:
        return ShaderWriter(kernel, self.limits).write()

    def compile(self, source: str) -> bytes:
        return source.encode()
