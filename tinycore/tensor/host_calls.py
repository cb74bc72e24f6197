"""Python functions of arrays that run between kernels, in a TinyJit's replays too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinycore.ir.dtype import DType
from tinycore.ir.numbers import Array, decode, storage_type
from tinycore.runtime.buffer import Buffer, ShardedBuffer
from tinycore.runtime.selection import canonical_name, open_device
from tinycore.tensor.arguments import ShapeError
from tinycore.tensor.host import _dtype_of
from tinycore.tensor.realize import materialized
from tinycore.tensor.stages import realize_in_stages
from tinycore.tensor.tensor import Tensor
from tinycore.tensor.trace import Called, JitError, recorder, untraced
from tinycore.tensor.value import Value


class _Form(NamedTuple):
    shape: tuple[Any, ...]
    dtype: DType


def _values(tensors: Sequence[Tensor]) -> list[Value]:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"a host function is given Tensors, not a {type(tensor).__name__}")
        if not all(isinstance(size, int) for size in tensor.shape):
            raise ShapeError(f"a host function needs fixed shapes, not {tensor.shape}")
    return [materialized(tensor.uop.arg) for tensor in tensors]


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _call(function: Callable[..., Any], forms: Sequence[_Form], buffers: Sequence[Buffer]) -> Any:
    arrays = []
    for (shape, dtype), buffer in zip(forms, buffers):
        buffer.read_into(_bytes_of(stored := np.empty(shape, storage_type(dtype))))
        arrays.append(decode(stored, dtype))
    with untraced():
        return function(*arrays)


def _results(returned: Any) -> tuple[list[Array], list[_Form]]:
    items = () if returned is None else returned
    if not isinstance(items, list | tuple):
        raise TypeError(
            f"a host function returns a list or tuple of arrays, not a {type(items).__name__}"
        )
    arrays = [np.asarray(item) for item in items]
    arrays = [np.asarray(x, x.dtype.newbyteorder("="), order="C") for x in arrays]
    return arrays, [_Form(x.shape, _dtype_of(x)) for x in arrays]


def _call_again(
    function: Callable[..., Any],
    inputs: Sequence[_Form],
    outputs: Sequence[_Form],
    buffers: Sequence[Buffer],
) -> None:
    arrays, forms = _results(_call(function, inputs, buffers))
    if forms != outputs:
        now, before = ([tuple(x) for x in each] for each in (forms, outputs))
        raise JitError(f"a host function returned {now} in a replay, but {before} when captured")
    for array, buffer in zip(arrays, buffers[len(inputs) :]):
        if isinstance(buffer, ShardedBuffer):
            buffer.fill(_bytes_of(array))
        elif buffer.nbytes:
            open_device(buffer.device).copy_in(buffer.region, _bytes_of(array))


def call_host(
    function: Callable[..., Any], *tensors: Tensor, device: str | Sequence[str] | None = None
) -> list[Tensor]:
    """Call `function` on each tensor's `numpy()`, now and at this point of each `TinyJit` replay.

    It returns None, or a list of arrays whose shapes and dtypes never change. They become tensors
    with no history, on `device`, or else where the first of `tensors` is.
    """
    values, results = _values(tensors), list[Tensor]()
    inputs = [_Form(tensor.shape, tensor.dtype) for tensor in tensors]
    where = tensors[0].device if tensors and device is None else canonical_name(device)

    def reached(_: int, buffers: Sequence[Buffer]) -> None:
        arrays, outputs = _results(_call(function, inputs, buffers))
        made = [Buffer.holding(where, _bytes_of(array)) for array in arrays]
        if (trace := recorder()) is not None:
            trace.note_inputs(values)
            trace.note_outputs(made)
            again = functools.partial(_call_again, function, inputs, outputs)
            trace.events.append(Called(again, [x.serial for x in (*buffers, *made)]))
        for (shape, dtype), buffer in zip(outputs, made):
            results.append(Tensor._holding(Value(shape, dtype, where, buffer=buffer)))

    realize_in_stages([values], reached)
    return results


def stream_to_host(function: Callable[..., object], groups: Sequence[Sequence[Tensor]]) -> None:
    """Compute all `groups` together, and call `function(i, *arrays)` as soon as group `i` is ready.

    The calls come in order, with the kernels of later groups still to run, so work that `function`
    starts in the background overlaps with those. A `TinyJit` replay does the same.
    """
    values = [_values(group) for group in groups]

    def reached(number: int, buffers: Sequence[Buffer]) -> None:
        forms = [_Form(tensor.shape, tensor.dtype) for tensor in groups[number]]
        call = functools.partial(_call, functools.partial(function, number), forms)
        call(buffers)
        if (trace := recorder()) is not None:
            trace.note_inputs(values[number])
            trace.events.append(Called(call, [buffer.serial for buffer in buffers]))

    realize_in_stages(values, reached)
