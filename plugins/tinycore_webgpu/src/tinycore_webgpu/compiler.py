"""The Compiler: the core's GPU schedule, and WGSL. The driver compiles that when it is loaded."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tinycore.backend import GPUCompiler, LinearKernel, source_fingerprint
from tinycore_webgpu.limits import Limits
from tinycore_webgpu.renderer.shader import ShaderWriter


def _needs(limits: Limits) -> set[str]:
    return {
        f"{limits.storage_buffers} storage bindings",
        f"bindings of {limits.binding_bytes} bytes",
        *["loops of any length"] * (limits.loop_steps is None),
    }


class WGSLCompiler(GPUCompiler):
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.target = limits.target()
        self.fingerprint = source_fingerprint(Path(__file__).parent)

    def requirements(self) -> set[str]:
        return _needs(self.limits)

    def capabilities(self) -> set[str]:
        """It runs what was made for fewer or smaller bindings, or for a budget of loop steps."""
        limits = self.limits
        lesser = [
            *(replace(limits, storage_buffers=count) for count in range(limits.storage_buffers)),
            *(
                replace(limits, binding_bytes=1 << n)
                for n in range(limits.binding_bytes.bit_length())
            ),
        ]
        return _needs(limits).union(*map(_needs, lesser))

    def render(self, kernel: LinearKernel) -> str:
        return ShaderWriter(kernel, self.limits).write()

    def compile(self, source: str) -> bytes:
        return source.encode()
