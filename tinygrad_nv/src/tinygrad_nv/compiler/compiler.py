"""The NV Compiler: the core's GPU schedule, one of two renderers, and what turns that into code."""

from __future__ import annotations

import re
from pathlib import Path

from tinycore.backend import (
    DeviceError,
    GPUCompiler,
    LinearKernel,
    Program,
    compile_llvm,
    llvm_version,
    options,
    source_fingerprint,
)
from tinygrad_nv.compiler import tools
from tinygrad_nv.compiler.architectures import runnable_on
from tinygrad_nv.compiler.code import Code
from tinygrad_nv.compiler.nvrtc import compile_cuda, nvrtc_version
from tinygrad_nv.renderer import CUDARenderer, PTXRenderer

_FOLDERS = [Path(__file__).parent.parent / name for name in ("compiler", "renderer")]
_CUDA_FLAGS = ("--fmad=false", "-w")  # only a MULADD may fuse
_FP8_MMA, _FP8_PTX_VERSION = re.compile(r"mma\S*\.(e4m3|e5m2)"), 84


class NVCompiler(GPUCompiler):
    """Its binaries are packed `Code`. That has a cubin if `cubin` is set, or if the source is CUDA
    C++, whose PTX is often too new for the driver.
    """

    def __init__(
        self, arch: str = "", renderer: str = "", cubin: bool = False, multiprocessors: int = 0
    ) -> None:
        if renderer not in ("", "PTX", "CUDA"):
            raise DeviceError(f"NV has no renderer {renderer!r}; there are PTX and CUDA")
        self.arch = arch or "sm_80"
        self._architecture = runnable_on(self.arch)[-1]
        self._cuda, self._cubin = renderer == "CUDA", cubin
        self._nvrtc = nvrtc_version() if self._cuda else None
        features = (self.arch, renderer or "PTX")
        self.target = self._architecture.target(
            multiprocessors, bool(options().ALLOW_TF32), features
        )
        self.fingerprint = f"{source_fingerprint(*_FOLDERS)} {self._tool_versions()}"

    def _tool_versions(self) -> str:
        if not self._cuda:
            return f"LLVM {llvm_version()} {tools.tool_fingerprint('ptxas') if self._cubin else ''}"
        if self._nvrtc:
            return f"NVRTC {self._nvrtc}"
        if tools.find_tool("nvcc") is None:
            raise DeviceError(
                "the CUDA renderer needs NVRTC or nvcc; run `pip install 'tinygrad_nv[cuda]'`, "
                "or use the default renderer, PTX"
            )
        return f"{tools.tool_fingerprint('nvcc')} {tools.tool_fingerprint('ptxas')}"

    def requirements(self) -> tuple[str, ...]:
        has_cubin = self._cubin or self._cuda
        return (f"{self.arch} cubin" if has_cubin else f"{self._architecture.name} PTX",)

    def capabilities(self) -> tuple[str, ...]:
        """A device that asks for cubins has no driver to compile PTX for it."""
        older = [] if self._cubin else runnable_on(self.arch)
        return (f"{self.arch} cubin", *(f"{each.name} PTX" for each in older))

    def render(self, kernel: LinearKernel) -> str:
        renderer = CUDARenderer if self._cuda else PTXRenderer
        return renderer(kernel, self._architecture.capability).render()

    def compile(self, source: str) -> bytes:
        if self._nvrtc:
            return compile_cuda(source, self.arch, *_CUDA_FLAGS).pack()
        if self._cuda:
            ptx = tools.nvcc(source, self.arch, *_CUDA_FLAGS)
        else:
            name, version = self._architecture.name, self._architecture.ptx_version
            if _FP8_MMA.search(source):
                version = max(version, _FP8_PTX_VERSION)
            ptx = compile_llvm(
                source, "nvptx64-nvidia-cuda", name, [f"+ptx{version}"], True
            ).decode()
        wants_cubin = self._cubin or self._cuda
        return Code(ptx, tools.assemble(ptx, self.arch) if wants_cubin else b"").pack()

    def disassemble(self, program: Program) -> str:
        """The PTX; and as far as NVIDIA's tools are there, the machine code and what it needs."""
        ptx, shared = (
            Code.unpack(program.binary).ptx,
            f"{program.shared_bytes} bytes of shared memory",
        )
        try:
            cubin, needs = tools.assemble_with_report(ptx, self.arch)
        except DeviceError as error:
            return f"{ptx}\n// {program.name}: {shared}; registers and spills unknown: {error}"
        listing = tools.machine_code(cubin) if tools.find_tool("nvdisasm") else ""
        return (
            f"{ptx}\n{listing}\n// {program.name} on {self.arch}: {needs.registers} registers, "
            f"{shared}, {needs.stack_bytes} bytes of stack, {needs.spill_store_bytes} bytes of "
            f"spill stores, {needs.spill_load_bytes} bytes of spill loads"
        )
