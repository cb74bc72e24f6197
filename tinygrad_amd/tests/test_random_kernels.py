"""Random expressions, which make LLVM choose instructions that the kit's plain ones do not.

On one element they run in the scalar unit, and on many in the vector unit, several to a lane.
"""

import operator
import random

import numpy as np
import pytest
from tinygrad_amd.simulator.isa import SIMULATED

from tinycore import Context, Tensor, dtypes

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMMON = [operator.add, operator.sub, operator.mul, Tensor.maximum, Tensor.minimum]
OF_INTEGERS = [
    *(operator.and_, operator.or_, operator.xor, operator.floordiv, operator.mod),
    *(lambda a, b: a << (b & 7), lambda a, b: a >> (b & 7), lambda a, b: ~a & b),
]
OF_FLOATS = [operator.truediv, lambda a, b: a.floor() - b.abs(), lambda a, b: a.round() * -b]
RELATIONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt]


def expression(choices, inputs, dtype, depth):
    def part(kind=dtype):
        return expression(choices, inputs, kind, depth - 1)

    draw = choices.random()
    if depth == 0 or draw < 0.05:
        return choices.choice(inputs[dtype])
    if draw < 0.25:
        return part(choices.choice(list(inputs))).cast(dtype)
    if draw < 0.4:
        kind = choices.choice(list(inputs))
        return choices.choice(RELATIONS)(part(kind), part(kind)).where(part(), part())
    function = choices.choice(COMMON + (OF_FLOATS if dtype in FLOATS else OF_INTEGERS))
    if draw < 0.65:
        return function(x := part(), x.full_like(choices.choice([1, 2, 3, 4, 8, 15, 16, 100, 127])))
    return function(part(), part())


def results(seed, size):
    choices, numbers = random.Random(seed), np.random.default_rng(seed)

    def values(dtype):
        if dtype in FLOATS:
            return Tensor(numbers.standard_normal(size) * 10.0 ** numbers.integers(-2, 4, size))
        bits = np.frombuffer(numbers.bytes(8 * size), dtype)[:size]
        return Tensor(bits >> numbers.integers(0, 8 * bits.itemsize, size).astype(dtype))

    kinds = choices.sample(INTEGERS + FLOATS, 2)
    arrays = {}
    with Context(DEV="PYTHON"):
        for kind in kinds:
            arrays[kind] = [values(kind).cast(kind).realize() for _ in range(3)]
    inputs = {kind: [x.to(None).realize() for x in xs] for kind, xs in arrays.items()}
    result = expression(choices, inputs, kinds[0], 4).realize().to("PYTHON")
    return (result.float() if result.dtype is dtypes.bfloat16 else result).numpy()


@pytest.mark.parametrize("arch", SIMULATED)
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in range(200)]
)
def test_a_random_expression_gives_the_reference_devices_bits(llvm, arch, seed):
    size = (1, 1, 100, 1 << 16)[seed % 4]
    with Context(DEV="PYTHON"):
        expected = results(seed, size)
    with Context(DEV=f"SIM+AMD::{arch}"):
        np.testing.assert_array_equal(results(seed, size), expected)
