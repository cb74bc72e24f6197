"""The adapters of this machine, best first, and their limits."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys

import wgpu  # type: ignore[import-untyped]

from tinycore.backend import DeviceError
from tinycore_webgpu.limits import LLVMPIPE_LOOP_STEPS, Limits

_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
# OpenGL reports any renderer that it does not know as a GPU.
_SOFTWARE = ("llvmpipe", "softpipe", "swiftshader", "basic render", "software")


def is_cpu(adapter: wgpu.GPUAdapter) -> bool:
    name = adapter.info["device"].lower()
    return adapter.info["adapter_type"] == "CPU" or any(word in name for word in _SOFTWARE)


def _rank(adapter: wgpu.GPUAdapter) -> tuple[bool, bool, int]:
    kind = adapter.info["adapter_type"]
    place = _KINDS.index(kind if kind in _KINDS else "Unknown")
    return is_cpu(adapter), adapter.info["backend_type"] == "OpenGL", place


def _enumerate() -> list[wgpu.GPUAdapter]:
    if sys.platform != "linux" or "XDG_RUNTIME_DIR" in os.environ:
        return wgpu.gpu.enumerate_adapters_sync()
    # Mesa looks for a Wayland display, and prints errors if it has no folder to look in.
    os.environ["XDG_RUNTIME_DIR"] = os.devnull
    try:
        return wgpu.gpu.enumerate_adapters_sync()
    finally:
        del os.environ["XDG_RUNTIME_DIR"]


@functools.cache
def adapters() -> list[wgpu.GPUAdapter]:
    """A GPU is listed once for each API that reaches it, so only the best one's API is kept."""
    try:
        found = sorted(_enumerate(), key=_rank)
    except Exception as error:
        raise DeviceError(f"wgpu cannot look for adapters: {error}") from error
    found = [x for x in found if x.limits["max-compute-invocations-per-workgroup"]]
    if not found:
        raise DeviceError(
            "WebGPU finds no adapter. Install your GPU's Vulkan driver; on Debian and Ubuntu, "
            "mesa-vulkan-drivers has those for AMD and Intel, and one that runs on the CPU"
        )
    return [x for x in found if x.info["backend_type"] == found[0].info["backend_type"]]


def describe(adapter: wgpu.GPUAdapter) -> str:
    kind = "on the CPU" if is_cpu(adapter) else adapter.info["adapter_type"]
    return f"{adapter.info['device']}, {adapter.info['backend_type']}, {kind}"


def open_adapter(adapter: wgpu.GPUAdapter, limits: Limits) -> wgpu.GPUDevice:
    """A device on which `wgpu` refuses whatever goes beyond `limits`."""
    required = {
        "max-storage-buffers-per-shader-stage": limits.storage_buffers,
        "max-storage-buffer-binding-size": limits.binding_bytes,
        "min-storage-buffer-offset-alignment": limits.binding_alignment,
        "max-compute-invocations-per-workgroup": limits.workgroup,
        "max-compute-workgroup-storage-size": limits.shared_bytes,
    }
    try:
        return adapter.request_device_sync(required_limits=dict(required))
    except (wgpu.GPUError, RuntimeError) as error:
        raise DeviceError(f"WEBGPU cannot open {describe(adapter)}: {error}") from error


def limits_of(adapter: wgpu.GPUAdapter, baseline: bool = False) -> Limits:
    """With `baseline`, no more than every adapter has."""
    given = adapter.limits
    limits = Limits(
        storage_buffers=min(given["max-storage-buffers-per-shader-stage"], 32),
        # A power of two, so that the next binding of a buffer starts aligned.
        binding_bytes=1 << min(given["max-storage-buffer-binding-size"].bit_length() - 1, 31),
        binding_alignment=given["min-storage-buffer-offset-alignment"],
        workgroup=min(
            given["max-compute-invocations-per-workgroup"], given["max-compute-workgroup-size-x"]
        ),
        shared_bytes=given["max-compute-workgroup-storage-size"],
        grid=min(given["max-compute-workgroups-per-dimension"], 65535),
    )
    is_capped = "llvmpipe" in adapter.info["device"]
    steps = LLVMPIPE_LOOP_STEPS if is_capped else None
    return dataclasses.replace(Limits() if baseline else limits, loop_steps=steps)
