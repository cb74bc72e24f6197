import itertools
import operator
from math import inf, nan

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from oracle import assert_same, check, normal

from tinycore import Tensor, Variable, dtypes

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, operator.mod]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]
CORNERS = np.float32([0.0, -0.0, 1, -1, 0.1, -2.5, 7, inf, -inf, nan])


@pytest.mark.parametrize("op", ARITHMETIC)
def test_arithmetic_broadcasts_and_takes_numbers_on_both_sides(device, op):
    check(op, None, (2, 1, 3), (4, 1))
    check(lambda x: op(x, 0.7) + op(2, x), None, (3,), backward=op is not operator.mod)


def test_scalars_and_empty_tensors_broadcast(device):
    check(lambda x, y, z: [x * y, y * y, z * y + x], None, (3,), (), (0, 1))


FLOAT_PAIRS = {
    "floor": lambda a, b: a // b,
    "trunc": lambda a, b: a.div(b, rounding_mode="trunc"),
    "mod": lambda a, b: a % b,
    "fmod": lambda a, b: a.fmod(b),
    "pow": lambda a, b: a**b,
    "maximum": lambda a, b: a.maximum(b),
    "minimum": lambda a, b: a.minimum(b),
    "copysign": lambda a, b: a.copysign(b),
    "clamp": lambda a, b: a.clamp(b, b + 1),
    "logaddexp": lambda a, b: a.logaddexp(b),
    "isclose": lambda a, b: [a.isclose(b), a.isclose(b, 0.5, 0.6, equal_nan=True)],
    "comparisons": lambda a, b: [op(a, b) for op in COMPARISONS],
}


@pytest.mark.parametrize("name", FLOAT_PAIRS)
def test_all_pairs_of_float_corners_match_pytorch(device, name):
    check(FLOAT_PAIRS[name], None, CORNERS[:, None], CORNERS, backward=False)


@pytest.mark.parametrize("name", ["trunc", "fmod", "maximum", "minimum", "copysign", "logaddexp"])
def test_binary_gradients_match_pytorch_also_at_ties(device, name):
    check(FLOAT_PAIRS[name], None, [1.5, -2.0, 0.0, 3.0, 5.5], [1.5, 0.7, -1.0, -3.0, 2.0])


def test_selection_matches_pytorch(device):
    mask = [[True], [False]]
    check(lambda m, a, b: m.where(a, b), torch.where, mask, (3,), (2, 3))
    check(lambda m, a: m.where(2, a), lambda m, a: torch.where(m, 2, a), mask, (3,))
    check(lambda m, a: a.masked_fill(m, -inf), None, mask, (2, 3))
    check(lambda a, b, w: [a.lerp(b, w), a.lerp(b, 0.9)], None, (4,), (4,), (4,))
    check(lambda x: [x.clamp(-1, 1), x.clip(None, 0), x.clamp(2, 1)], None, [-2.0, -0.5, 0.5, 3.0])


def test_clamp_passes_the_gradient_at_its_limits(device):
    check(lambda x: x.clamp(-1, 1), None, [-2.0, -1.0, 1.0, 2.0])
    check(lambda x, low: x.clamp(low), None, [-2.0, -1.0, 1.0], [-1.0, -1.0, 0.0])


def test_unary_operators_and_tests_match_pytorch(device):
    check(lambda x: [-x, abs(x), +x], None, [-2.0, 0.0, 3.0])
    check(lambda x: [x.isnan(), x.isinf(), x.isfinite(), x.logical_not()], None, CORNERS)
    check(lambda x: [x.isinf(detect_negative=False)], lambda x: [x.isposinf()], CORNERS)
    check(lambda x: [~x, x.isnan(), x.isinf(), x.isfinite(), ~(x > 0)], None, [-3, 0, 2**31 - 1])


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 2.5, 11])
def test_constant_powers_match_pytorch(device, exponent):
    check(lambda x: x**exponent, None, [0.0, 0.3, 1.0, 2.5, -1.5])


def test_tensor_powers_match_pytorch(device):
    check(lambda x, y: [x**y, 2**y], None, [0.0, 0.5, 2.0, 3.0], [2.0, -1.5, 0.0, 3.0])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
def test_integer_operators_match_pytorch(device, dtype):
    a = np.array([[-128], [-7], [-1], [0], [1], [3], [127]]).astype(dtype)
    b = np.array([-3, -2, 1, 2, 5, 39]).astype(dtype)
    check(
        lambda a, b: [a**b, a**3, a // b, a % b, a.fmod(b), FLOAT_PAIRS["trunc"](a, b)], None, a, b
    )


@pytest.mark.parametrize("op", BITWISE)
def test_bitwise_operators_match_numpy(device, op):
    a, b = np.int32([[-9], [0], [77]]), np.int32([0, 1, 31, 32])
    assert_same(op(Tensor(a), Tensor(b)), op(a, b))
    assert_same(op(5, Tensor(b)), op(5, b))


def test_a_number_that_the_dtype_cannot_hold_counts_with_its_value(device):
    x = Tensor([0, 44, 255], dtype=dtypes.uint8)
    assert ((x < 300).tolist(), (x == 300).tolist()) == ([True] * 3, [False] * 3)
    assert (x > -1).tolist() == [True] * 3
    assert (
        x.clamp(-5, 300).tolist() == (x % 256).tolist() == x.minimum(999).tolist() == [0, 44, 255]
    )
    assert (x >> 256).tolist() == (x // 256).tolist() == [0, 0, 0]
    assert (Tensor([2**24 + 1], dtype=dtypes.uint64) > Tensor([2**24])).item()


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_integers_that_no_one_dtype_holds_compare_exactly(device, name):
    compare = getattr(operator, name)
    unsigned, signed = (
        [0, 2**62, 2**63 - 1, 2**63, 2**64 - 1],
        [-(2**63), -1, 0, 2**62 + 1, 2**63 - 1],
    )
    u, s = Tensor(unsigned, dtype="uint64"), Tensor(signed, dtype="int64")
    assert compare(u[:, None], s).tolist() == [[compare(a, b) for b in signed] for a in unsigned]
    assert compare(s[:, None], u).tolist() == [[compare(a, b) for b in unsigned] for a in signed]
    assert compare(u, Tensor(-1, dtype="int8")).tolist() == [compare(a, -1) for a in unsigned]
    for x, values, number in [(u, unsigned, -1), (u, unsigned, 2**64), (s, signed, 2**63)]:
        assert compare(x, number).tolist() == [compare(a, number) for a in values]


@pytest.mark.parametrize(
    "names",
    [
        "bool uint8 uint8",
        "uint8 int8 int16",
        "uint16 int32 int32",
        "uint32 int8 int64",
        "uint64 int8 float32",
        "int64 float16 float16",
        "int32 fp8e4m3 fp8e4m3",
        "fp8e4m3 fp8e5m2 float16",
        "fp8e4m3 bfloat16 bfloat16",
        "float16 bfloat16 float32",
        "float32 float64 float64",
    ],
)
def test_two_tensors_promote(names):
    a, b, result = (Tensor.ones(1, dtype=name) for name in names.split())
    assert (a + b).dtype is (b * a).dtype is a.maximum(b).dtype is a.cat(b).dtype is result.dtype


@pytest.mark.parametrize("dtype", dtypes.all, ids=str)
def test_numbers_and_variables_are_weak(dtype):
    x, n = Tensor.ones(2, dtype=dtype), Variable("n", 0, 3).bind(2)
    as_float = dtype if dtypes.is_float(dtype) else dtypes.float32
    as_number = dtypes.int32 if dtype is dtypes.bool else dtype
    assert (x + True).dtype is x.square().dtype is x.abs().dtype is dtype
    assert {y.dtype for y in (x + 1, n * x, x**2, x.relu(), (x > 0).where(x, 2))} == {as_number}
    assert {y.dtype for y in (x * 1.5, x + np.float64(2), x / x, x.exp(), x.mean())} == {as_float}


def test_variables_arrays_and_lists_are_operands(device):
    x, n = Tensor([1.0, 2.0]), Variable("n", 0, 9).bind(3)
    assert (x / n + (n - x)).tolist() == pytest.approx([1 / 3 + 2, 2 / 3 + 1])
    assert ((x + 1 < n).tolist(), (n > x + 1).tolist()) == ([True, False], [True, False])
    assert (x * np.float32([2, 3]) + [1, 1]).tolist() == [3, 7]


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_narrow_float_is_rounded_once(device, name):
    values = normal(64)
    ours, theirs = Tensor(values).cast(name), torch.tensor(values).to(getattr(torch, name))
    for function in (lambda x: x * 0.1, lambda x: x * 1e-8 * 1e5, lambda x: x.sigmoid()):
        assert_same(function(ours), function(theirs), rtol=0, atol=0)


def test_in_place_operators_write_through_aliases(device):
    expected = np.int32([[40, 50], [60, 70]])
    x = Tensor(expected)
    for name in "add sub mul floordiv pow mod lshift rshift or xor and".split():  # noqa: SIM905
        op, row, amount = getattr(operator, f"i{name}"), x[1], 2 + len(name)
        assert op(row, amount) is row
        op(expected[1], amount)
        assert_array_equal(x.numpy(), expected, err_msg=name)


def test_in_place_operators_keep_history_and_dtype(device):
    def updated(x, y):
        total = x * 1
        total += y
        total /= 3
        return total

    check(updated, None, (2, 3), (3,))
    half = Tensor([1.0]).half()
    half += Tensor([2.0])
    assert (half.dtype, half.item()) == (dtypes.float16, 3)


def test_tensors_hash_by_identity_and_differ_from_other_objects():
    a, b = Tensor([1]), Tensor([1])
    assert len({a, b, a}) == 2
    assert operator.eq(a, None) is False
    assert (a != "a") is True


def test_cast_shorthands_match_pytorch(device):
    names = ["float", "half", "bfloat16", "double", "short", "int", "long", "bool"]
    check(lambda x: [getattr(x, name)() for name in names], None, [-1.7, 0.0, 300.3], rtol=1e-2)
    x = Tensor([1])
    assert [getattr(x, name)().dtype for name in names] == [getattr(dtypes, name) for name in names]
    assert (x.is_floating_point(), x.half().is_floating_point()) == (False, True)


@pytest.mark.parametrize(
    ("old", "new"), list(itertools.permutations(["int8", "float16", "float32", "uint64"], 2))
)
def test_bitcast_matches_a_numpy_view(device, old, new):
    values = (np.arange(32, dtype=np.uint8) * 37 & 0xBB).reshape(2, 16).view(old)
    assert_array_equal(Tensor(values).bitcast(new).numpy(), values.view(new), strict=True)


def test_bitcast_of_bools_and_scalars(device):
    assert Tensor([0, 2], dtype=dtypes.uint8).bitcast(dtypes.bool).int().tolist() == [0, 1]
    assert Tensor([True, True]).bitcast(dtypes.int16).tolist() == [257]
    assert Tensor(1.0).bitcast(dtypes.int32).item() == 0x3F800000


def test_threefry_gives_the_known_answers_of_random123(device):
    counters = Tensor([0, 2**64 - 1, 0x85A308D3_243F6A88], dtype=dtypes.uint64)
    keys = Tensor([0, 2**64 - 1, 0x03707344_13198A2E], dtype=dtypes.uint64)
    expected = [0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C]
    assert counters.threefry(keys).tolist() == expected


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + Tensor.ones(2), RuntimeError, r"\(2, 3\) and \(2,\)"),
        (lambda x: (x > 0).where(x, x.T), ValueError, r"\(2, 3\) and \(3, 2\)"),
        (lambda x: x[:, : Variable("n", 1, 3).bind(3)] + x, ValueError, "broadcast"),
        (lambda x: x + "1", TypeError, "str"),
        (lambda x: x + None, TypeError, "NoneType"),
        (lambda x: x.to("PYTHON") + x.to("CPU"), RuntimeError, "devices"),
        (lambda x: x & x, TypeError, "float32"),
        (lambda x: x << 1, RuntimeError, "float32"),
        (lambda x: ~x, TypeError, "float32"),
        (lambda x: x.bool() - x.bool(), TypeError, "bool"),
        (lambda x: x.int() ** -1, RuntimeError, "power"),
        (lambda x: x.div(2, rounding_mode="up"), ValueError, "up"),
        (lambda x: x.clamp(), RuntimeError, "at least one"),
        (lambda x: operator.iadd(x[0], x), RuntimeError, r"\(2, 3\).*\(3,\)"),
        (lambda x: operator.itruediv(x.int(), 2), RuntimeError, "float32.*int32"),
        (lambda x: x.bitcast(dtypes.int64), RuntimeError, r"\(2, 3\)"),
        (lambda x: x.threefry(x), TypeError, "uint64"),
    ],
)
def test_bad_operands_raise_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones(2, 3))
