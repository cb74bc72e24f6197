"""A target with nothing but bool, int32, uint32 and float32, interpreted, against NumPy."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tinycore import Context, Tensor, dtypes
from tinycore.backend import DeviceError, Ops, Target, toposort
from tinycore.codegen.decompose import decompose
from tinycore.codegen.lanes import pack, unpack
from tinycore.codegen.linearize import linearize
from tinycore.ir.loops import after, barrier, end, group, shared
from tinycore.ir.numbers import numpy_type
from tinycore.ir.ops import ELEMENTWISE, RangeKind
from tinycore.ir.semantics import apply
from tinycore.ir.spec import Level, verify
from tinycore.ir.uop import TRUE, UOp, alu, const
from tinycore.runtime import selection
from tinycore.runtime.devices import interpreter
from tinycore.runtime.devices.python import PythonDevice, ReferenceCompiler

I32, F32 = dtypes.int32, dtypes.float32
WORDS = Target("words", dtypes=frozenset({dtypes.bool, I32, dtypes.uint32, F32}), index_bits=32)
MISSING = [x for x in dtypes.ints if x not in WORDS.dtypes]
NAME = "PYTHON:32"


def by_name(name, values):
    return pytest.mark.parametrize(name, values, ids=lambda x: x.name)


def assert_only_words(graph):
    """Short integers are only moved and cast, and only a launch scalar is long."""
    for node in toposort(graph):
        if node.dtype.bits == 64:
            assert {x.op for x in toposort(node)} <= {Ops.VARIABLE, Ops.CONST, Ops.SHR, Ops.BITCAST}
        involved = {x.dtype.scalar for x in (node, *node.src)}
        if node.op in ELEMENTWISE and any(x.bits < 32 for x in involved - WORDS.dtypes):
            assert node.op is Ops.CAST and I32 in involved
        if node.op is Ops.CAST and node.src[0].dtype.kind == "f":
            assert node.dtype.scalar is not dtypes.uint32


class WordCompiler(ReferenceCompiler):
    def __init__(self):
        super().__init__()
        self.target, self.fingerprint = WORDS, "words"

    def render(self, kernel):
        assert_only_words(kernel.graph)
        return super().render(kernel)


@pytest.fixture
def words(monkeypatch):
    monkeypatch.setitem(selection._opened, NAME, PythonDevice(WordCompiler()))
    with Context(DEV=NAME):
        yield


def launch(graph, arrays, target=WORDS):
    lowered = decompose(graph, target)
    verify(lowered, Level.PROGRAM, "decompose")
    assert_only_words(lowered)
    memory = [array.view(np.uint8) for array in arrays]
    interpreter.interpret(linearize(lowered, "test", len(arrays), ()), memory, ())


def run(build, dtype, *arrays):
    count = len(arrays[0])
    at = UOp(Ops.RANGE, I32, (const(count, I32),), (0, RangeKind.GLOBAL))
    buffers = [UOp(Ops.PARAM, dtype, (), (slot + 1, count)) for slot in range(len(arrays))]
    value = build(*(UOp(Ops.LOAD, dtype, (buffer, at, TRUE)) for buffer in buffers))
    result, output = np.zeros(count, numpy_type(value.dtype)), (0, count)
    stored = UOp(Ops.STORE, src=(UOp(Ops.PARAM, value.dtype, (), output), at, value, TRUE))
    launch(end(stored, at), [result, *arrays])
    return result


def samples(dtype, count=60):
    """Edges, and random numbers of every length."""
    rng, powers = np.random.default_rng(0), (0, 1, 3, 7, 8, 15, 16, 24, 31, 32, 33, 48, 62, 63)
    edges = [sign * ((1 << n) + d) for n in powers for d in (-1, 0, 1) for sign in (1, -1)]
    lengths = rng.integers(0, 64, count).tolist()
    drawn = [int.from_bytes(rng.bytes(8), signed=True) >> n for n in lengths]
    return np.unique(np.array([x % 2**64 for x in edges + drawn], np.uint64).astype(dtype.name))


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(samples(dtype), samples(dtype))]


@by_name("dtype", MISSING)
def test_every_integer_op_gives_what_numpy_does(dtype):
    a, b = pairs(dtype)
    binary = "ADD SUB MUL FLOORDIV MOD TRUNCDIV TRUNCMOD MAX MIN AND OR XOR SHL SHR"
    cases = {"NEG ABS": [a], f"{binary} CMPLT CMPLE CMPEQ CMPNE": [a, b], "MULADD": [a, b, a]}
    for names, operands in cases.items():
        for op in map(Ops.__getitem__, names.split()):
            result = run(lambda *x, op=op: alu(op, *x), dtype, *operands)
            expected = apply(op, dtype, operands, dtype).astype(result.dtype)
            assert_array_equal(result, expected, op.name)


@by_name("dtype", [dtypes.int64, dtypes.uint64])
def test_shifts_by_every_amount(dtype):
    x, by = (grid.ravel() for grid in np.meshgrid(samples(dtype), np.arange(66, dtype=dtype.name)))
    assert_array_equal(run(lambda a, b: a << b, dtype, x, by), x << by)
    assert_array_equal(run(lambda a, b: a >> b, dtype, x, by), x >> by)
    for n in (0, 1, 31, 32, 33, 63):
        assert_array_equal(run(lambda a, n=n: (a << n) ^ (a >> n), dtype, x), (x << n) ^ (x >> n))


@pytest.mark.parametrize("ulps", [-3, 0, 3])
def test_long_division_is_exact_even_if_float_division_is_not(monkeypatch, ulps):
    def inexact(op, *rest):
        result = apply(op, *rest)
        return (result.view(np.int32) + ulps).view(np.float32) if op is Ops.DIV else result

    monkeypatch.setattr(interpreter, "apply", inexact)
    rng = np.random.default_rng(1)
    a, b = (rng.integers(0, 2**64, 20000, np.uint64) for _ in range(2))
    b = np.maximum(b >> rng.integers(0, 64, len(b), np.uint64), 1)
    a[::2] = (a - a % b - rng.integers(0, 2, len(b), np.uint64))[::2]  # at a multiple, or one short
    assert_array_equal(run(lambda x, y: x // y, dtypes.uint64, a, b), a // b)
    for divisor in (3, 1000, 2**28 + 1, 2**46 + 1, 2**63 + 1):  # larger ones take fewer steps
        assert_array_equal(run(lambda x, d=divisor: x % d, dtypes.uint64, a), a % divisor)


@by_name("dtype", [*dtypes.ints, dtypes.bool])
def test_casts_from_and_to_every_integer(dtype):
    x = samples(dtype, 2000)
    for other in (*dtypes.ints, dtypes.bool, F32):
        assert_array_equal(run(lambda a, to=other: a.cast(to), dtype, x), x.astype(other.name))
    floats = samples(dtypes.int64, 500).astype(np.float32)
    floats = np.concatenate([floats, floats * 2, floats / 3, np.float32([np.nan, np.inf, -np.inf])])
    assert_array_equal(
        run(lambda a: a.cast(dtype), F32, floats), apply(Ops.CAST, dtype, [floats], F32)
    )


def test_a_long_integer_is_rounded_to_a_float_once():
    ties = [(2**24 + odd << n) + d for odd in (1, 3) for n in range(1, 40) for d in (-1, 0, 1)]
    x = np.array(ties, np.uint64)
    assert_array_equal(run(lambda a: a.cast(F32), dtypes.uint64, x), x.astype(np.float32))


def test_values_that_fit_in_a_word_are_computed_in_one():
    word = UOp(Ops.LOAD, I32, (UOp(Ops.PARAM, I32, (), (0, 1)), const(0, I32), TRUE))
    lowered = decompose(((word & 0xFFFF).cast(dtypes.int64) // 7).cast(F32), WORDS)
    work = [x.op for x in toposort(lowered) if x.op in ELEMENTWISE - {Ops.BITCAST}]
    assert work == [Ops.AND, Ops.TRUNCDIV, Ops.CAST]


def test_float64_is_cast_to_and_from_float32_bit_for_bit():
    rng = np.random.default_rng(2)
    edges = [0, 1, 2**23 - 1, 2**23, 0x7F7FFFFF, 0x7F800000, 0x7FC00000, 2**31]
    bits = np.concatenate([edges, rng.integers(0, 2**32, 20000), rng.integers(0, 2**23, 500)])
    single = bits.astype(np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        exact = single.astype(np.float64)
        ties = exact + np.spacing(single).astype(np.float64) / 2
        anything = rng.integers(0, 2**64, 5000, np.uint64).view(np.float64)
        double = np.concatenate(
            [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 1), anything]
        )
        rounded = double.astype(np.float32)
    widen = run(lambda a: a.cast(dtypes.float64), F32, single)
    for got, wanted in (
        (widen, exact),
        (run(lambda a: a.cast(F32), dtypes.float64, double), rounded),
    ):
        assert_array_equal(got, wanted)
        assert_array_equal(np.signbit(got), np.signbit(wanted))


@by_name("dtype", [dtypes.int8, dtypes.int64])
@pytest.mark.parametrize("fetches", [False, True])
def test_vectors_pass_through_shared_memory_without_vector_arithmetic(dtype, fetches):
    lanes = 4 if dtype.bits == 8 else 2
    x = np.resize(samples(dtype), 8 * lanes)
    item = UOp(Ops.RANGE, I32, (const(8, I32),), (0, RangeKind.LOCAL))
    result, source = (UOp(Ops.PARAM, dtype, (), (slot, len(x))) for slot in range(2))
    common, at, vector = shared(dtype, len(x), 1), item * lanes, dtype.vec(lanes)
    if fetches:
        done = barrier(UOp(Ops.FETCH, src=(common, at, source, at, TRUE), arg=lanes), unfinished=0)
    else:
        done = barrier(
            UOp(Ops.STORE, src=(common, at, UOp(Ops.LOAD, vector, (source, at, TRUE)), TRUE))
        )
    other = UOp(Ops.LOAD, vector, (after(common, done), (7 - item) * lanes, TRUE))
    tripled = pack([lane * 3 for lane in unpack(other)])
    graph = end(group(UOp(Ops.STORE, src=(result, at, tripled, TRUE))), item)
    for node in toposort(decompose(graph, WORDS)):
        assert node.dtype.lanes == 1 or node.op in (Ops.LOAD, Ops.PACK, Ops.SHUFFLE)
    launch(graph, [out := np.zeros_like(x), x])
    assert_array_equal(out.reshape(8, lanes), x.reshape(8, lanes)[::-1] * 3)


@by_name("dtype", [dtypes.int8, dtypes.uint16, dtypes.int64, dtypes.uint64])
def test_reductions_scans_sorts_and_gathers(words, dtype):
    x = np.random.default_rng(3).choice(samples(dtype), (3, 21))
    t = Tensor(x)
    assert_array_equal(t.sum(1, dtype=dtype).numpy(), x.sum(1, x.dtype))
    assert_array_equal(t.pad((2, 3)).max(1).numpy(), np.pad(x, ((0, 0), (2, 3))).max(1))
    assert_array_equal(t.argmin(1).numpy(), x.argmin(1))
    assert_array_equal(t.cumsum(1).numpy().astype(x.dtype), x.cumsum(1, x.dtype))
    assert_array_equal(t.sort(1)[0].numpy(), np.sort(x, 1))
    assert_array_equal(t[:, Tensor(np.int64([20, -2, 0]))].numpy(), x[:, [20, -2, 0]])


def test_a_position_beyond_32_bits_is_out_of_range(words):
    places = Tensor(np.int64([1, 2**32 + 1, -(2**32) + 1]))
    assert Tensor([5.0, 6.0, 7.0]).gather(0, places).tolist() == [6, 0, 0]


def test_a_write_in_place_reads_both_words_first(words):
    t = Tensor(np.int64([3, -5])).realize()
    assert t.assign(t << 32).tolist() == [3 << 32, -5 << 32]


def test_a_long_constant_that_keeps_changing_keeps_both_words(words):
    t = Tensor(np.int64([1, -1])).realize()
    for n in (3, 2**40, -(2**50), 2**33 + 7, -1):
        assert (t + n).tolist() == [n + 1, n - 1]
        assert Tensor.full((2,), n / 3, dtype=dtypes.float64).contiguous().tolist() == [n / 3] * 2


def test_random_numbers_are_those_of_a_full_target(words):
    def draw(device):
        Tensor.manual_seed(2**40 + 5)
        options = {"device": device}
        drawn = Tensor.rand(20, **options), Tensor.randint(20, high=1000, **options)
        return [x.numpy() for x in (*drawn, Tensor.randn(20, **options))]

    with Context(DEV="PYTHON"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(selection._opened, "PYTHON:33", PythonDevice(ReferenceCompiler()))
        expected = draw("PYTHON:33")
    for got, wanted in zip(draw(NAME), expected):
        assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "dtype"),
    list(itertools.product(["exp", "sin", "log"], ["float32", "float16", "bfloat16"])),
)
def test_transcendentals_need_nothing_wider(words, name, dtype):
    x = torch.tensor([0.01, 0.5, 3, 10, 6e4, 1e20]).to(getattr(torch, dtype))
    got = getattr(Tensor(x.float().numpy()).cast(dtype), name)().float().numpy()
    assert_allclose(got, getattr(x, name)().float().numpy(), rtol=4 * torch.finfo(x.dtype).eps)


def test_float64_arithmetic_is_refused_by_name_and_nothing_is_lost(words):
    x = np.random.default_rng(4).normal(size=(3, 5))
    t = Tensor(x)
    with pytest.raises(DeviceError, match=f"{NAME} has no float64 arithmetic; cast to float32"):
        (t * 2).realize()
    assert_array_equal(t.T.contiguous().numpy(), x.T)
    assert_array_equal((t.float() ** 2).double().numpy(), x.astype(np.float32) ** 2)
