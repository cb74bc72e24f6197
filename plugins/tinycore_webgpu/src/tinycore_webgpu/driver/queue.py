"""Gathers dispatches and copies into one submission, since each submission is dear."""

from __future__ import annotations

from typing import NamedTuple

import wgpu  # type: ignore[import-untyped]

from tinycore_webgpu.interface import UNIFORM_BYTES

_BATCH = 64  # commands: enough to spread the cost, and few enough to keep the GPU fed
_UNFINISHED_BYTES = 256 << 20


class Dispatch(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    bindings: wgpu.GPUBindGroup
    grid: tuple[int, ...]
    uniforms_at: int


class Transfer(NamedTuple):
    source: wgpu.GPUBuffer
    source_offset: int
    destination: wgpu.GPUBuffer
    destination_offset: int
    nbytes: int


class Queue:
    """Offsets and sizes are multiples of 4. One thread may use it at a time."""

    def __init__(self, device: wgpu.GPUDevice) -> None:
        self._device = device
        self._pending: list[Dispatch | Transfer] = []
        self._uniforms = bytearray()
        self._unfinished_bytes = 0
        self._alignment = device.limits["min-uniform-buffer-offset-alignment"]
        self._uniform_buffer = device.create_buffer(
            size=(_BATCH + 1) * UNIFORM_BYTES,
            usage=wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST,
        )
        block = {"type": "uniform", "has_dynamic_offset": True}
        self.uniform_layout = device.create_bind_group_layout(
            entries=[{"binding": 0, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": block}]
        )
        resource = {"buffer": self._uniform_buffer, "offset": 0, "size": UNIFORM_BYTES}
        self._uniform_group = device.create_bind_group(
            layout=self.uniform_layout, entries=[{"binding": 0, "resource": resource}]
        )

    def dispatch(
        self,
        pipeline: wgpu.GPUComputePipeline,
        bindings: wgpu.GPUBindGroup,
        grid: tuple[int, ...],
        scalars: bytes,
    ) -> None:
        at = 0  # every block starts with zeros, which is all that a kernel without scalars reads
        if scalars:
            at = len(self._uniforms)
            self._uniforms += bytes(8) + scalars + bytes(-(8 + len(scalars)) % self._alignment)
        self._add(Dispatch(pipeline, bindings, grid, at))

    def transfer(self, transfer: Transfer) -> None:
        self._add(transfer)

    def _add(self, command: Dispatch | Transfer) -> None:
        self._pending.append(command)
        if len(self._pending) >= _BATCH:
            self.submit()

    def write(self, buffer: wgpu.GPUBuffer, offset: int, data: memoryview) -> None:
        if self._pending:  # a write comes before all that is submitted after it
            self.submit()
        self._device.queue.write_buffer(buffer, offset, data)
        self.hold(data.nbytes)

    def hold(self, nbytes: int) -> None:
        """Count staging memory that queued work keeps, and wait when there is much of it."""
        self._unfinished_bytes += nbytes
        if self._unfinished_bytes >= _UNFINISHED_BYTES:
            self.finish()

    def read(self, buffer: wgpu.GPUBuffer, offset: int, nbytes: int) -> memoryview:
        if self._pending:
            self.submit()
        self._unfinished_bytes = 0
        return memoryview(self._device.queue.read_buffer(buffer, offset, nbytes))

    def submit(self) -> None:
        pending, self._pending = self._pending, []
        uniforms, self._uniforms = self._uniforms, bytearray()
        if uniforms:
            self._device.queue.write_buffer(self._uniform_buffer, 0, uniforms)
        encoder = self._device.create_command_encoder()
        compute, bound_at = None, None
        for command in pending:
            if isinstance(command, Transfer):
                if compute is not None:
                    compute.end()
                compute = None
                encoder.copy_buffer_to_buffer(*command)
                continue
            if compute is None:
                compute, bound_at = encoder.begin_compute_pass(), None
            compute.set_pipeline(command.pipeline)
            compute.set_bind_group(0, command.bindings)
            if bound_at != (bound_at := command.uniforms_at):
                compute.set_bind_group(1, self._uniform_group, [bound_at])
            compute.dispatch_workgroups(*command.grid or (1,))
        if compute is not None:
            compute.end()
        self._device.queue.submit([encoder.finish()])

    def finish(self) -> None:
        self.submit()
        self._device.queue.on_submitted_work_done_sync()
        self._unfinished_bytes = 0
