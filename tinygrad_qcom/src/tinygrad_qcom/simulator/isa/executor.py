"""Runs a dispatch. Where work items part ways, those that are furthest back go first."""

from __future__ import annotations

import math

import numpy as np

from tinygrad_qcom.simulator.isa.decoder import Code, decode
from tinygrad_qcom.simulator.isa.fibers import FIRST_SHARED, Dispatch, Fibers
from tinygrad_qcom.simulator.memory import AddressSpace, Array, SimulatorError

_FIBERS_AT_ONCE = 16384


def _check_limits(code: Code, dispatch: Dispatch) -> None:
    highest = max((x for x in code.registers if x < FIRST_SHARED), default=-1) // 4
    if highest >= dispatch.full_registers:
        raise SimulatorError(f"r{highest} is beyond the {dispatch.full_registers} registers given")
    given = () if dispatch.constants is None else dispatch.constants
    for number in sorted(code.constants):
        if number >= len(given) or given[number] < 0:
            raise SimulatorError(f"c{number // 4}.{'xyzw'[number % 4]} is read, but was not loaded")


class Executor:
    block_limit = 20_000_000
    """A dispatch that goes through more basic blocks than this has hung."""

    def __init__(self, chip_number: int, space: AddressSpace) -> None:
        self._chip_number, self._space = chip_number, space

    def run(self, dispatch: Dispatch) -> None:
        code = decode(dispatch.code, self._chip_number)
        _check_limits(code, dispatch)
        total, batch = math.prod(dispatch.grid), _FIBERS_AT_ONCE // dispatch.workgroup
        with np.errstate(all="ignore"):
            for first in range(0, total, batch):
                groups = np.arange(first, min(first + batch, total))
                self._run_fibers(code, Fibers(dispatch, self._space, groups, code.registers))

    def _run_fibers(self, code: Code, fibers: Fibers) -> None:
        parked: dict[int, Array | None] = {0: None}

        def park(place: int, mask: Array | None) -> None:
            others = parked.get(place)
            if others is not None and mask is not None:
                mask = None if (joined := others | mask).all() else joined
            parked[place] = mask

        for _ in range(self.block_limit):
            if not parked:
                return
            place = min(parked)
            steps, following, condition, target = code.blocks[place]
            mask = fibers.mask = fibers.unparked = parked.pop(place)
            for number, step in steps:
                try:
                    step(fibers)
                except SimulatorError as error:
                    line = code.lines[number]
                    raise SimulatorError(f"instruction {number}, `{line}`: {error}") from None
            if fibers.mask is not mask:
                raise SimulatorError(f"predication is still on after the block at {place}")
            if following is None:
                continue
            if condition is None:
                park(following, mask)
                continue
            taken = condition(fibers)
            taken, rest = (taken, ~taken) if mask is None else (taken & mask, mask & ~taken)
            if not rest.any():
                park(target, mask)
            elif not taken.any():
                park(following, mask)
            else:
                park(target, taken)
                park(following, rest)
        raise SimulatorError("the shader does not end")
