"""Branches and loops. They run in Python, so a TinyJit capture holds a loop written out."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinycore import JitError, Tensor
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.operators.sequences import stacked
from tinycore_onnx.values import Data, Ints, Value, at_axis, to_array, to_tensor


@operator("If")
def branch(condition: Data, *, then_branch: Any, else_branch: Any) -> tuple[Value, ...]:
    try:
        holds = bool(to_array(condition).item())
    except JitError:
        # A replay cannot branch, but it can compute both sides and choose between equal shapes.
        pairs = list(zip(then_branch(), else_branch()))
        if not all(hasattr(a, "shape") and a.shape == b.shape for a, b in pairs):
            raise
        return tuple([condition.reshape(()).where(to_tensor(a), to_tensor(b)) for a, b in pairs])
    return tuple((then_branch if holds else else_branch)())


def _realized(values: list[Value]) -> list[Value]:
    """So that each pass has the same short graph, whose kernels are compiled once."""
    if tensors := [x for x in values if isinstance(x, Tensor)]:
        Tensor.realize(*tensors)
    return values


def _collected(passes: Sequence[Sequence[Value]], probe: Any, axes: Sequence[int]) -> list[Tensor]:
    """With no passes, `probe` traces one for the shapes and dtypes of the empty results."""
    if passes or not axes:
        return [stacked(column, axis) for column, axis in zip(zip(*passes), axes)]
    ones = (stacked([x], axis) for x, axis in zip(probe()[-len(axes) :], axes))
    return [x[at_axis(axis, x.ndim, slice(0))] for x, axis in zip(ones, axes)]


@operator("Loop")
def loop(count: int | None, condition: Data, *carried: Value, body: Any) -> tuple[Value, ...]:
    state, passes = list(carried), []
    going = np.array(True) if condition is None else condition
    for number in itertools.count() if count is None else range(count):
        if (condition is not None or count is None) and not to_array(going).item():
            break
        going, *results = _realized(body(np.array(number, np.int64), going, *state))
        state = results[: len(state)]
        passes.append(results[len(state) :])
    axes = [0] * (len(body.graph.outputs) - 1 - len(state))
    return *state, *_collected(passes, lambda: body(np.array(0, np.int64), going, *state), axes)


@operator("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[Value, ...]:
    state, zeros, passes = list(inputs[:-num_scan_inputs]), itertools.repeat(0), []
    ways = zip(inputs[len(state) :], scan_input_axes or zeros, scan_input_directions or zeros)
    scanned = [(x.flip(axis) if backwards else x, axis) for x, axis, backwards in ways]
    for number in range(scanned[0][0].shape[scanned[0][1]]):  # type: ignore[arg-type]
        results = _realized(
            body(*state, *(x[at_axis(axis, x.ndim, number)] for x, axis in scanned))
        )
        state = results[: len(state)]
        passes.append(results[len(state) :])
    axes = scan_output_axes or [0] * (len(body.graph.outputs) - len(state))
    outputs = _collected(
        passes, lambda: body(*state, *(x.sum(axis).cast(x.dtype) for x, axis in scanned)), axes
    )
    ways = zip(outputs, axes, scan_output_directions or zeros)
    return *state, *(x.flip(axis) if backwards else x for x, axis, backwards in ways)


@operator("SequenceMap")
def map_sequence(first: list[Data], *others: Value, body: Any) -> tuple[Value, ...]:
    columns = (x if isinstance(x, list) else itertools.repeat(x) for x in others)
    results = [body(*items) for items in zip(first, *columns)]
    return tuple([[row[at] for row in results] for at in range(len(body.graph.outputs))])
