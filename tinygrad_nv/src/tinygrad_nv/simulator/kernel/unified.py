"""/dev/nvidia-uvm: it owns the GPUs' page tables, and maps the resource manager's memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tinygrad_nv.driver.kernel import numbers as nv
from tinygrad_nv.simulator.kernel.objects import Card, Resource, ResourceManager, require

_PAGE_BYTES, _HUGE_PAGE_BYTES = 4096, 2 << 20


@dataclass
class _Range:
    length: int
    mapped: tuple[Card, Resource] | None = None


class UnifiedMemory:
    def __init__(self, manager: ResourceManager, is_control_file: Callable[[int], bool]) -> None:
        self._manager, self._is_control_file = manager, is_control_file
        self._gpus: set[bytes] = set()
        self._ranges: dict[int, _Range] = {}
        structs = manager.structs
        self.requests: dict[int, tuple[Any, Callable[[Any], None]]] = {
            nv.UVM_REGISTER_GPU: (structs.RegisterGPU, self._register_gpu),
            nv.UVM_REGISTER_GPU_VASPACE: (structs.RegisterSpace, self._register_space),
            nv.UVM_REGISTER_CHANNEL: (structs.RegisterChannel, self._register_channel),
            nv.UVM_CREATE_EXTERNAL_RANGE: (structs.CreateRange, self._reserve),
            nv.UVM_MAP_EXTERNAL_ALLOCATION: (structs.MapRange, self._map),
            nv.UVM_FREE: (structs.FreeRange, self._free),
        }

    def _resource(self, call: Any, uuid: Any, handle: int, *kinds: int) -> Resource:
        require(self._is_control_file(call.rmCtrlFd))
        found = self._manager.find(call.hClient, handle, *kinds)
        require(bytes(uuid) == found.card.uuid and bytes(uuid) in self._gpus)
        return found

    def _register_gpu(self, call: Any) -> None:
        uuid = bytes(call.gpu_uuid)
        require(uuid in {card.uuid for card in self._manager.cards} - self._gpus)
        self._gpus.add(uuid)

    def _register_space(self, call: Any) -> None:
        space = self._resource(call, call.gpuUuid, call.hVaSpace, nv.FERMI_VASPACE_A)
        require(space.parameters.flags & nv.NV_VASPACE_ALLOCATION_FLAGS_IS_EXTERNALLY_OWNED)
        space.registered = True

    def _register_channel(self, call: Any) -> None:
        kind = self._manager.generation.channel
        channel = self._resource(call, call.gpuUuid, call.hChannel, kind)
        self._reserve(call)
        channel.registered = True

    def _reserve(self, call: Any) -> None:
        base, length = call.base, call.length
        require(base and length and (base | length) % _PAGE_BYTES == 0, nv.NV_ERR_INVALID_ADDRESS)
        clear = all(x + y.length <= base or base + length <= x for x, y in self._ranges.items())
        require(clear, nv.NV_ERR_INVALID_ADDRESS)
        self._ranges[base] = _Range(length)

    def _map(self, call: Any) -> None:
        kinds = nv.NV01_MEMORY_SYSTEM, nv.NV01_MEMORY_LOCAL_USER
        memory = self._resource(call, call.perGpuAttributes[0].gpuUuid, call.hMemory, *kinds)
        require(call.gpuAttributesCount == 1 and call.offset == 0, nv.NV_ERR_NOT_SUPPORTED)
        huge = nv.NVOS32_ATTR_PAGE_SIZE.of(memory.parameters.attr) == nv.NVOS32_ATTR_PAGE_SIZE_HUGE
        aligned = (call.base | call.length) % (_HUGE_PAGE_BYTES if huge else _PAGE_BYTES) == 0
        whole = self._ranges.get(call.base) == _Range(call.length)
        require(aligned and whole and call.length == len(memory.memory), nv.NV_ERR_INVALID_ADDRESS)
        memory.card.space.map(call.base, memory.memory)
        self._ranges[call.base].mapped, memory.registered = (memory.card, memory), True

    def _free(self, call: Any) -> None:
        require(call.base in self._ranges, nv.NV_ERR_INVALID_ADDRESS)
        freed = self._ranges.pop(call.base)
        require(getattr(call, "length", freed.length) == freed.length, nv.NV_ERR_INVALID_ADDRESS)
        if freed.mapped is not None:
            card, memory = freed.mapped
            card.space.unmap(call.base)
            memory.registered = False
