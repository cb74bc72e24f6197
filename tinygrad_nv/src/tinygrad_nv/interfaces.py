"""Opens a device through each interface, on the hardware or on the simulator."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tinycore.backend import DeviceError, DeviceSpec
from tinygrad_nv.compiler import NVCompiler, architecture_for
from tinygrad_nv.driver.cuda.device import CUDADevice
from tinygrad_nv.driver.cuda.library import Library
from tinygrad_nv.driver.kernel.client import Client
from tinygrad_nv.driver.kernel.device import KernelDevice
from tinygrad_nv.driver.kernel.gpu import GPU
from tinygrad_nv.driver.kernel.system import System

real_library: Callable[[], Library] = functools.cache(Library)


@functools.cache
def real_client() -> Client:
    return Client(System())


def describe(library: Library) -> list[str]:
    """Each GPU. Raises DeviceError if the first, which is the default, is too old."""
    found = library.devices()
    if found:
        architecture_for(found[0].major, found[0].minor)
    return [f"{x.name}, sm_{x.major}{x.minor}, {x.memory_bytes / 2**30:.0f} GiB" for x in found]


def open_cuda(spec: DeviceSpec, library: Library, kind: type = CUDADevice) -> CUDADevice:
    found = library.devices()
    if spec.index >= len(found):
        raise DeviceError(f"there is no GPU {spec.index}; libcuda finds {len(found)}")
    gpu = found[spec.index]
    exact = f"sm_{gpu.major}{gpu.minor}"
    # PTX runs on every later GPU, but the renderer CUDA makes machine code.
    arch = exact if spec.renderer == "CUDA" else architecture_for(gpu.major, gpu.minor)
    compiler = NVCompiler(spec.arch or arch, spec.renderer, multiprocessors=gpu.multiprocessors)
    if int(compiler.arch[3:]) > int(exact[3:]):
        raise DeviceError(f"code for {spec.arch} cannot run on this {gpu.name}, which is {exact}")
    return kind(str(spec), compiler, library, spec.index)


_gpu = functools.cache(GPU)  # unified memory takes one address space for each GPU


def open_kernel(spec: DeviceSpec, client: Client, kind: type = KernelDevice) -> KernelDevice:
    gpu = _gpu(client, spec.index)
    if spec.arch not in ("", gpu.arch):
        raise DeviceError(
            f"code for {spec.arch} cannot run on this {gpu.name}, which is {gpu.arch}"
        )
    compiler = NVCompiler(gpu.arch, spec.renderer, cubin=True, multiprocessors=gpu.multiprocessors)
    return kind(str(spec), compiler, gpu)
