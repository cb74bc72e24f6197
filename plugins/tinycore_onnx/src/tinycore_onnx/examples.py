"""The inputs on which `tinycore onnx` runs a model: from the user's files, or made up."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Sequence

import numpy as np

from tinycore import dtypes
from tinycore_onnx.errors import OnnxError
from tinycore_onnx.signature import Spec
from tinycore_onnx.values import Array, numpy_type


def _settings(option: str, given: Sequence[str], names: Collection[str]) -> dict[str, str]:
    found = {}
    for text in given:
        # A model's names may hold "=", and so may a path.
        name = max((x for x in names if text.startswith(f"{x}=")), key=len, default=None)
        if name is None:
            choices = f"one of: {', '.join(names)}" if names else "a name, and the model has none"
            raise OnnxError(f"{option} {text} must start with NAME=, where NAME is {choices}")
        found[name] = text.removeprefix(f"{name}=")
    return found


def _size(text: str) -> int:
    if not text.strip().isdecimal():
        raise OnnxError(f"{text!r} is not a size")
    return int(text)


def _from_file(path: str) -> Array:
    with open(path, "rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise OnnxError(f"{path} is not a whole .npy file of numbers: {error}") from None


def _made_up(name: str, spec: Spec, shape: Sequence[int], random: np.random.Generator) -> Array:
    """Wide integers are 0 or 1, which fit any table of ids, and masks hide nothing."""
    dtype = spec.dtype or dtypes.float32
    values: Array
    if "mask" in name.lower() or (not dtypes.is_float(dtype) and np.prod(shape) == 1):
        values = np.ones(shape)
    elif dtypes.is_float(dtype):
        values = random.standard_normal(shape)
    else:
        values = random.integers(
            0, 128 if dtypes.is_int(dtype) and dtype.itemsize == 1 else 2, shape
        )
    return np.asarray(values).astype(numpy_type(dtype))


def example_inputs(specs: dict[str, Spec], arguments: argparse.Namespace) -> dict[str, Array]:
    named = {size: 1 for x in specs.values() for size in x.shape or () if isinstance(size, str)}
    inputs = {
        name: specs[name].accept(name, _from_file(path))
        for name, path in _settings("--input", arguments.input, specs).items()
    }
    shapes = {name: x.shape for name, x in inputs.items()}
    for name, text in _settings("--shape", arguments.shape, specs).items():
        shapes.setdefault(name, tuple(map(_size, text.replace(",", "x").split("x"))))
    for name, shape in shapes.items():
        pairs = zip(specs[name].shape or (), shape)
        named |= {axis: size for axis, size in pairs if isinstance(axis, str) and axis != "?"}
    named |= {name: _size(x) for name, x in _settings("--dim", arguments.dim, named).items()}
    random = np.random.default_rng(0)
    for name, spec in specs.items():
        if name in inputs or spec.optional:
            continue
        if spec.sequence:
            raise OnnxError(f"the input {name!r} is a sequence; run this model from Python")
        if name not in shapes and spec.shape is None:
            raise OnnxError(f"the model declares no shape for {name!r}; give --shape {name}=1x2x3")
        declared = [named[size] if isinstance(size, str) else size for size in spec.shape or ()]
        inputs[name] = spec.accept(name, _made_up(name, spec, shapes.get(name, declared), random))
    return inputs
