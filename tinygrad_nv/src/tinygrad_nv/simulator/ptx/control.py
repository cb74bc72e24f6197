"""Runs basic blocks. All threads that are at the same one run it together, the earliest first."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinygrad_nv.simulator.ptx.blocks import BasicBlock
from tinygrad_nv.simulator.ptx.errors import Hang, SimulatorError
from tinygrad_nv.simulator.ptx.numbers import Array
from tinygrad_nv.simulator.ptx.threads import WARP, Threads


def _choose(blocks: Sequence[BasicBlock], waiting: dict[int, Array], threads: Threads) -> int:
    """Threads that are to meet wait until no others can move."""
    if len(waiting) == 1:
        return next(iter(waiting))
    if free := [number for number in waiting if not blocks[number].meets]:
        return min(free)
    alive = np.logical_or.reduce(list(waiting.values()))
    for number in sorted(waiting):
        size = WARP if blocks[number].meets == "warp" else threads.block_threads
        here, elsewhere = (
            x.reshape(-1, size).any(1) for x in (waiting[number], alive & ~waiting[number])
        )
        if not (here & elsewhere).any():
            return number
    # A shuffle may name only part of a warp, and checks that for itself.
    if of_warps := [number for number in waiting if blocks[number].meets == "warp"]:
        return min(of_warps)
    raise Hang("the threads of a block wait at different barriers")


def _run_block(block: BasicBlock, threads: Threads, others_wait: bool) -> None:
    before = [threads.registers[slot] for slot in block.lasting] if others_wait else []
    if threads.counts is not None:
        warps = len(np.unique(threads.warps_of(threads.active)))
        for statement in block.statements:
            threads.counts.instructions[statement.opcode] += warps
    try:
        for step in block.steps:
            step(threads)
    except SimulatorError as error:
        raise type(error)(f"`{block.statements[block.steps.index(step)]}`: {error}") from None
    threads.keep_inactive(block.lasting, before)


def run(blocks: Sequence[BasicBlock], threads: Threads, alive: Array, max_steps: float) -> None:
    waiting = {0: alive} if blocks else {}

    def send(mask: Array, number: int) -> None:
        if number < len(blocks):
            waiting[number] = waiting[number] | mask if number in waiting else mask

    steps = 0
    while waiting:
        number = _choose(blocks, waiting, threads)
        block, mask = blocks[number], waiting.pop(number)
        count = np.count_nonzero(mask)
        threads.mask = None if count == threads.count else mask
        _run_block(block, threads, bool(waiting))
        if (steps := steps + len(block.statements)) > max_steps:
            raise Hang(f"it has not ended after {max_steps} instructions")
        taken = mask if block.condition is None else mask & block.condition(threads)
        if taking := np.count_nonzero(taken):
            send(taken, block.target)
        if taking < count:
            send(mask ^ taken, number + 1)
