"""Random programs of views, arithmetic, reductions and writes give what NumPy does, line by line.

PROGRAM_EXAMPLES raises the number of programs.
"""

import math
import os
import random

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tinycore import Context, Tensor, TinyJit

EXAMPLES = int(os.environ.get("PROGRAM_EXAMPLES", "40"))
SIZES = [1, 2, 3, 4, 6, 8, 9, 17, 24, 40]
TYPES = ["float32", "float32", "int32", "int64", "float64", "int16", "float16"]


class Program:
    """Each line is a function of (values, whether they are Tensors) that returns a new value.

    Values are kept small and whole, so every order of summing gives the same answer.
    """

    def __init__(self, rng):
        self.rng = rng
        self.inputs = [self.array(self.shape()) for _ in range(rng.randint(1, 3))]
        self.values = [x.copy() for x in self.inputs]
        self.families = list(range(len(self.inputs)))  # equal for values that alias
        self.expanded = set()
        self.lines = []
        makers = [self.view, self.view, self.arithmetic, self.arithmetic, self.reduce, self.write]
        makers += [self.matmul, self.assemble, self.realize, self.index, self.normalize]
        for _ in range(rng.randint(2, 12)):
            i = max(rng.randrange(len(self.values)) for _ in range(2))
            if made := rng.choice(makers)(i, self.values[i]):
                text, line, aliases = made
                self.lines.append((f"v{len(self.values)} = v{i}.{text}", line))
                self.values.append(line(self.values, False))
                self.families.append(self.families[i] if aliases else len(self.families))
                if aliases and i in self.expanded:
                    self.expanded.add(len(self.values) - 1)

    def __repr__(self):
        inputs = [f"v{i}: {x.dtype}{x.shape}" for i, x in enumerate(self.inputs)]
        return "\n".join(inputs + [text for text, _ in self.lines])

    def shape(self):
        return tuple(self.rng.choice(SIZES) for _ in range(self.rng.randint(1, 3)))

    def array(self, shape, dtype=None):
        numbers = np.random.default_rng(self.rng.randrange(1000)).integers(-3, 4, shape)
        return np.asarray(numbers).astype(dtype or self.rng.choice(TYPES))

    def slices(self, shape):
        def one(size):
            start = self.rng.randrange(max(size, 1))
            step = self.rng.choice([1, 1, 1, 2, 3, -1])
            cut = slice(start, self.rng.choice([None, self.rng.randint(0, size)]), step)
            return self.rng.choice([slice(None), slice(None), cut])

        return (*map(one, shape), Ellipsis)

    def view(self, i, x):
        rng, kind = self.rng, self.rng.choice(["slice", "permute", "reshape", "expand"])
        if kind == "slice":
            key = self.slices(x.shape)
            return f"[{key}]", lambda v, ours: v[i][key], True
        if kind == "permute":
            order = rng.sample(range(x.ndim), x.ndim)
            return (
                f"permute({order})",
                lambda v, ours: (v[i].permute if ours else v[i].transpose)(order),
                True,
            )
        if kind == "expand" and x.ndim < 4:
            shape = (rng.choice([2, 5]), *x.shape)
            self.expanded.add(len(self.values))
            return (
                f"expand({shape})",
                lambda v, ours: v[i].expand(shape) if ours else np.broadcast_to(v[i], shape),
                True,
            )
        first = rng.choice([d for d in range(1, 41) if x.size % d == 0])
        shape = (first, x.size // first)
        if np.shares_memory(x.reshape(shape), x):
            return f"reshape({shape})", lambda v, ours: v[i].reshape(shape), True
        return f"reshape({shape}) * 1", lambda v, ours: v[i].reshape(shape) * 1, False

    def partner(self, shape, dtype):
        """A value that broadcasts to `shape`, and its name."""
        fitting = [j for j, y in enumerate(self.values) if y.shape == shape[len(shape) - y.ndim :]]
        if fitting and self.rng.random() < 0.8:
            j = self.rng.choice(fitting)
            flip = (
                *(slice(None, None, self.rng.choice([1, -1])) for _ in self.values[j].shape),
                ...,
            )
            return f"v{j}[{flip}]", lambda v, ours: cast(v[j][flip], dtype, ours)
        data = self.array(tuple(self.rng.choice([1, size]) for size in shape), dtype)
        return f"data{data.shape}", lambda v, ours: Tensor(data) if ours else data

    def arithmetic(self, i, x):
        dtype = self.rng.choice([x.dtype.name, self.rng.choice(TYPES)])
        name, other = self.partner(x.shape, dtype)
        kind = self.rng.choice(["+", "*", "max", "where"])

        def line(v, ours):
            a, b = cast(v[i], dtype, ours), other(v, ours)
            if kind in "+*":
                return small(a + b if kind == "+" else a * b, ours)
            if kind == "max":
                return a.maximum(b) if ours else np.asarray(np.maximum(a, b))
            return (a < b).where(a, -b) if ours else np.where(a < b, a, -b)

        return f"cast({dtype}) {kind} {name}", line, False

    def reduce(self, i, x):
        if x.ndim == 0 or x.size == 0:
            return None
        axes = tuple(self.rng.sample(range(x.ndim), self.rng.randint(1, x.ndim)))
        kind = self.rng.choice(["sum", "sum", "max", "cumsum", "argmax"])
        axes = axes[0] if kind in ("cumsum", "argmax") else axes

        def line(v, ours):
            result = getattr(cast(v[i], "float32", ours), kind)(axes)
            return small(cast(result, "float32", ours), ours)

        return f"{kind}({axes})", line, False

    def normalize(self, i, x):
        if x.ndim == 0 or x.size == 0:
            return None
        axis = self.rng.choice([-1, -1, self.rng.randrange(x.ndim)])

        def line(v, ours):
            keep = {"keepdim" if ours else "keepdims": True}
            a = cast(v[i], "float32", ours)
            centred = small(a - a.max(axis, **keep), ours)
            return small(centred + centred.sum(axis, **keep), ours)

        return f"normalize({axis})", line, False

    def matmul(self, i, x):
        if x.ndim < 2 or x.size > 20000:
            return None
        name, other = self.partner((x.shape[-1], self.rng.choice(SIZES)), "float32")
        if other(self.values, False).shape[:-1] != x.shape[-1:]:
            return None
        return (
            f"@ {name}",
            lambda v, ours: small(cast(v[i], "float32", ours) @ other(v, ours), ours),
            False,
        )

    def assemble(self, i, x):
        if x.ndim == 0 or x.size > 20000:
            return None
        if self.rng.random() < 0.5:
            widths = tuple((self.rng.randint(0, 3), self.rng.randint(1, 9)) for _ in x.shape)
            return (
                f"pad({widths})",
                lambda v, ours: v[i].pad(widths) if ours else np.pad(v[i], widths),
                False,
            )
        axis = self.rng.randrange(x.ndim)
        return (
            f"cat(itself + 1, {axis})",
            lambda v, ours: (
                v[i].cat(v[i] + 1, dim=axis) if ours else np.concatenate([v[i], v[i] + 1], axis)
            ),
            False,
        )

    def index(self, i, x):
        if x.ndim == 0 or x.size == 0:
            return None
        rows = [self.rng.randrange(-len(x), len(x)) for _ in range(self.rng.choice([1, 3, 11]))]
        if i in self.expanded or self.rng.random() < 0.5:
            return f"[{rows}]", lambda v, ours: v[i][rows], False
        name, other = self.partner((len(rows), *x.shape[1:]), x.dtype.name)

        def line(v, ours):
            v[i][rows] = other(v, ours)
            return v[i]

        return f"[{rows}] = {name}", line, True

    def write(self, i, x):
        if i in self.expanded:
            return None
        key = self.slices(x.shape)
        name, other = self.partner(x[key].shape, x.dtype.name)
        adds = self.rng.random() < 0.5

        def line(v, ours):
            value = other(v, ours)
            v[i][key] = small(v[i][key] + value, ours) if adds else value if ours else value.copy()
            return v[i]

        return f"[{key}] {'+' * adds}= {name}", line, True

    def realize(self, i, x):
        return "realize()", lambda v, ours: v[i].realize() if ours else v[i], True

    def run(self, inputs, ours):
        values = list(inputs)
        for _, line in self.lines:
            values.append(line(values, ours))
        return values


def cast(x, dtype, ours):
    return x.cast(dtype) if ours else np.asarray(x).astype(dtype)


def small(x, ours):
    return x.fmod(7) if ours else np.asarray(np.fmod(x, 7))


def assert_same(program, tensors, arrays, order):
    for i in order:
        assert_array_equal(tensors[i].numpy(), arrays[i], f"v{i} of\n{program}", strict=True)


@pytest.mark.parametrize("device", ["PYTHON", "CPU", "PYTHON+CPU"])
@pytest.mark.parametrize("jit", [False, True])
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(seed=st.integers(0, 2**32))
def test_random_programs_agree_with_numpy(device, jit, seed):
    rng = random.Random(f"{seed} {device} {jit}")
    program = Program(rng)
    count = len(program.values)
    wanted = rng.sample(range(count), math.ceil(count / 2))
    with Context(DEV=device):
        tensors, arrays = [Tensor(x) for x in program.inputs], [x.copy() for x in program.inputs]
        if not jit:
            ours = program.run(tensors, True)
            if rng.random() < 0.5:
                Tensor.realize(*(ours[i] for i in wanted))
            return assert_same(program, ours, program.run(arrays, False), wanted)
        given_count = rng.randint(0, len(tensors))  # the others are captured

        @TinyJit
        def step(*given):
            values = program.run([*given, *tensors[given_count:]], True)
            return {i: values[i] for i in wanted}

        for _ in range(4):
            assert_same(program, step(*tensors[:given_count]), program.run(arrays, False), wanted)
            assert_same(program, tensors, arrays, range(len(arrays)))
