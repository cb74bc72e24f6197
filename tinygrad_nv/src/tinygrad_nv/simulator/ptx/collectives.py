"""Instructions at which threads meet: the block's barrier, and a warp's shuffles and votes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinygrad_nv.simulator.ptx.errors import SimulatorError
from tinygrad_nv.simulator.ptx.numbers import Array
from tinygrad_nv.simulator.ptx.operands import Operands
from tinygrad_nv.simulator.ptx.table import instruction
from tinygrad_nv.simulator.ptx.threads import WARP, Step, Threads


def require_whole_warps(threads: Threads) -> None:
    if threads.mask is not None:
        warps = threads.mask.reshape(-1, WARP)
        if (warps.any(1) != warps.all(1)).any():
            raise SimulatorError("only some threads of a warp run what all must run together")


@instruction(r"(?:bar|barrier)(?:\.cta)?\.sync(?:\.aligned)?")
def _barrier(file: Operands, operands: Sequence[str]) -> Step:
    if tuple(operands) != ("0",):
        raise SimulatorError("only barrier 0, of the whole block, is simulated")

    def step(threads: Threads) -> None:
        here = np.ones(threads.count, bool) if threads.mask is None else threads.mask
        threads.shared.barrier(np.logical_or.reduce(here.reshape(threads.blocks, -1), 1))

    return step


def _ballot(threads: Threads, flags: Array) -> Array:
    """For each thread, a bit for each active thread of its warp whose flag is set."""
    flags = threads.spread(flags) if threads.mask is None else flags & threads.mask
    return np.packbits(flags, bitorder="little").view("<u4").repeat(WARP)


def _refuse_if(threads: Threads, wrong: Array, what: str) -> None:
    if np.count_nonzero(threads.of_active(wrong)):
        raise SimulatorError(what)


@instruction(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def _shuffle(file: Operands, operands: Sequence[str], mode: str) -> Step:
    writers = [file.writer(*pair) for pair in zip(operands[0].split("|"), ("b32", "pred"))]
    readers = [file.reader(operand, "s32") for operand in operands[1:]]

    def step(threads: Threads) -> None:
        values, choice, control, members = (read(threads) for read in readers)
        lane, choice, segment = threads.everyone & 31, choice & 31, control >> 8 & 31
        first = lane & segment
        limit = first | control & 31 & ~segment
        if mode == "idx":
            other = first | choice & ~segment
        else:
            other = lane ^ choice if mode == "bfly" else lane + (-1 if mode == "up" else 1) * choice
        inside = other >= limit if mode == "up" else other <= limit
        other = np.where(inside, other, lane)
        present = members & _ballot(threads, np.ones(1, bool)).view(np.int32)
        _refuse_if(threads, present >> lane & 1 == 0, "a thread is not in its own member mask")
        _refuse_if(threads, present >> other & 1 == 0, "it reads a thread that takes no part")
        picked = threads.spread(values)[threads.everyone - lane + other]
        for write, result in zip(writers, (picked, inside)):
            write(threads, result)

    return step


@instruction(r"vote\.sync\.(all|any)\.(pred)")
@instruction(r"vote\.sync\.(ballot)\.(b32)")
def _vote(file: Operands, operands: Sequence[str], mode: str, kind: str) -> Step:
    write, read = file.writer(operands[0], kind), file.reader(operands[1], "pred")
    members = file.reader(operands[2], "b32")

    def step(threads: Threads) -> None:
        votes = _ballot(threads, read(threads) ^ (mode == "all")) & members(threads)
        write(threads, votes if mode == "ballot" else (votes == 0) == (mode == "all"))

    return step
