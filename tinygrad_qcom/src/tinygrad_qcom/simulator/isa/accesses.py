"""Loads and stores of global, shared and private memory, and of images."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_qcom.simulator.isa.fibers import Fibers, Step
from tinygrad_qcom.simulator.isa.operands import Operands, dtype_of, toward_zero
from tinygrad_qcom.simulator.memory import Array, SimulatorError

Active = Array | slice
Locator = Callable[[Fibers, Active, int], tuple[Array, Array]]
"""Gives bytes, and where in them each active work item's access of so many bytes starts."""

ACCESSES = frozenset({"ldg", "stg", "ldg.a", "stg.a", "ldl", "stl", "ldp", "stp"})
_SIZES = {"u8": 1, "u16": 2, "s16": 2, "f16": 2, "u32": 4, "s32": 4, "f32": 4}
_NAME = r"r\d+\.[xyzw]"
_DISPLACED = re.compile(rf"[glp]\[({_NAME})([+-]\d+)?\]")
_INDEXED = re.compile(rf"g\[({_NAME})\+(?:({_NAME})|\(({_NAME})<<(\d+)\))\]")


def _global(operands: Operands, text: str) -> Locator:
    if match := _INDEXED.fullmatch(text):
        index, shift, distance = operands.reader(match[2] or match[3]), int(match[4] or 0), 0
    elif match := _DISPLACED.fullmatch(text):
        index, shift, distance = None, 0, int(match[2] or 0)
    else:
        raise SimulatorError(f"unknown address {text}")
    low, high = operands.reader(match[1]), operands.reader(match[1], step=1)

    def locate(fibers: Fibers, active: Active, nbytes: int) -> tuple[Array, Array]:
        addresses = (high(fibers)[active].astype(np.int64) << 32) + low(fibers)[active]
        if index is not None:
            addresses += index(fibers)[active].astype(np.int64) << shift
        first, last = int(addresses.min()), int(addresses.max())
        return fibers.space.view(first + distance, last - first + nbytes), addresses - first

    return locate


def _local(operands: Operands, text: str) -> Locator:
    match = _DISPLACED.fullmatch(text)
    if match is None:
        raise SimulatorError(f"unknown address {text}")
    read, distance = operands.reader(match[1]), np.uint32(int(match[2] or 0) % (1 << 32))
    shared = text[0] == "l"

    def locate(fibers: Fibers, active: Active, nbytes: int) -> tuple[Array, Array]:
        offsets = read(fibers)[active] + distance
        size = fibers.dispatch.shared_bytes if shared else fibers.dispatch.private_bytes
        if int(offsets.max()) + nbytes > size:
            space = "shared" if shared else "private"
            raise SimulatorError(f"{offsets.max()} is beyond the {size} bytes of {space} memory")
        if shared:
            return fibers.shared, fibers.group[active] * size + offsets
        return fibers.private, fibers.everyone[active] * size + offsets

    return locate


def access(operands: Operands, name: str, kind: str, words: Sequence[str]) -> Step:
    if kind not in _SIZES:
        raise SimulatorError(f"unknown type {kind}")
    loads, size, count = name.startswith("ld"), _SIZES[kind], int(words[2])
    address, first = words[:2][:: -1 if loads else 1]
    first = "h" * (size < 4) + first.removeprefix("h")  # not all forms show it
    locate = (_global if address[0] == "g" else _local)(operands, address)
    dtype, shift = np.dtype(f"u{size}"), size.bit_length() - 1
    registers = [operands.storage(first, i) for i in range(count)]

    def step(fibers: Fibers) -> None:
        if fibers.mask is not None and not fibers.mask.any():
            return
        active = fibers.active()
        memory, offsets = locate(fibers, active, size * count)
        if np.bitwise_or.reduce(offsets) % size:
            raise SimulatorError(f"an access of {size} bytes is not aligned")
        elements, positions = memory.view(dtype), offsets >> shift
        for i, register in enumerate(registers):
            if loads:
                register(fibers)[active] = elements[i:].take(positions)
            else:
                elements[i:][positions] = register(fibers)[active]

    return step


def _image(table: Sequence[Array], slot: int, what: str) -> Array:
    if slot >= len(table):
        raise SimulatorError(f"no {what} is bound to slot {slot}")
    return table[slot]


def _inside(texels: Array, x: Array, y: Array) -> Array:
    return (x < texels.shape[1]) & (y < texels.shape[0])  # unsigned, so negatives are outside


def _converted(values: Array, dtype: Any) -> Array:
    narrows = dtype.itemsize < values.itemsize
    return toward_zero(values, dtype) if narrows else values.astype(dtype, copy=False)


def sample(operands: Operands, words: Sequence[str]) -> Step:
    """`isam.1d (f32)(xyzw)r0.x, r1.x, s#0, t#0`. Any bound sampler has a zero border."""
    result = re.fullmatch(r"\((f16|f32)\)\(([xyzw]+)\)(.+)", words[0])
    if result is None or len(words) != 4:
        raise SimulatorError("unknown form")
    sampler, slot = int(words[2].removeprefix("s#")), int(words[3].removeprefix("t#"))
    half, channels = result[1] == "f16", ["xyzw".index(x) for x in result[2]]
    registers = [operands.storage(result[3], channel) for channel in channels]
    reads = [operands.reader(words[1], step=i) for i in (0, 1)]

    def step(fibers: Fibers) -> None:
        _image(fibers.dispatch.textures, sampler, "sampler")
        texels, active = _image(fibers.dispatch.textures, slot, "texture"), fibers.active()
        x, y = (read(fibers)[active] for read in reads)
        inside = _inside(texels, x, y)
        found = _converted(texels[y * inside, x * inside], dtype_of("f", half))
        found[~inside] = 0
        for channel, register in zip(channels, registers):
            register(fibers)[active] = found[:, channel].view(dtype_of("u", half))

    return step


def store_texel(operands: Operands, words: Sequence[str]) -> Step:
    """`stib.b.typed.2d.f32.4.imm r0.x, r1.x, 0`. A write outside the image is refused."""
    channels = [operands.reader(words[0], "f", step=i) for i in range(4)]
    reads, slot = [operands.reader(words[1], step=i) for i in (0, 1)], int(words[2])

    def step(fibers: Fibers) -> None:
        texels, active = _image(fibers.dispatch.storage, slot, "image"), fibers.active()
        x, y = (read(fibers)[active] for read in reads)
        if not _inside(texels, x, y).all():
            raise SimulatorError("a texel outside the image is written")
        values = np.stack([read(fibers)[active] for read in channels], 1)
        texels[y, x] = _converted(values, texels.dtype)

    return step
