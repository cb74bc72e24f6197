from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, check, normal

from tinycore import Tensor, Variable, dtypes

THEIR_NAMES = {"max": "amax", "min": "amin"}
FOLDS = ["sum", "max", "min", "mean", "var", "std", "logsumexp"]


def pair(name, axis, keepdim=False):
    def theirs(x):
        axes = tuple(range(x.ndim)) if axis is None and name == "logsumexp" else axis
        return getattr(torch, THEIR_NAMES.get(name, name))(x, dim=axes, keepdim=keepdim)

    return lambda x: getattr(x, name)(axis, keepdim), theirs


@pytest.mark.parametrize("name", FOLDS)
@pytest.mark.parametrize(("axis", "keepdim"), [(None, False), ((0, -1), True)])
def test_reductions_match_pytorch(device, name, axis, keepdim):
    check(*pair(name, axis, keepdim), (2, 3, 4))


def test_ties_zeros_and_constant_rows_have_pytorchs_gradients(device):
    rows = [[2.0, 2.0, 2.0], [0.0, 3.0, 3.0], [0.0, 0.0, -1.0]]
    for name in ("prod", "max", "min", "std"):
        check(*pair(name, 1), rows)


@pytest.mark.parametrize("correction", [0, 0.5, 5])
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_corrections_match_pytorch(device, correction):
    check(
        lambda x: [*x.var_mean(1, correction=correction), *x.std_mean(0, True, correction)],
        lambda x: [
            *torch.var_mean(x, 1, correction=correction),
            *torch.std_mean(x, 0, keepdim=True, correction=correction),
        ],
        (3, 4),
        backward=False,
    )


def test_variance_survives_a_large_mean(device):
    assert Tensor([10000.0, 10001.0, 10002.0]).var().item() == 1


@pytest.mark.parametrize("name", ["argmax", "argmin", "any", "all"])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_positions_and_truths_match_pytorch(device, name, axis):
    rows = [[1, 5, 5, 1], [0, nan, 9, nan], [-inf, -inf, -inf, -inf], [0, 0, 0, 0]]
    check(*pair(name, axis, keepdim=axis == 0), rows)


def test_positions_of_integers_and_bools(device):
    assert Tensor([-(2**31), 4, -(2**31)]).argmin().item() == 0
    assert Tensor([False, True, True]).argmax().item() == 1


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "logsumexp", "any", "all"])
def test_an_empty_axis_reduces_as_in_pytorch(device, name):
    check(*pair(name, 1), (2, 0))
    check(*pair(name, 0), (2, 0))


@pytest.mark.parametrize("name", ["sum", "prod", "max", "mean", "argmax", "logsumexp", "all"])
def test_a_scalar_reduces_over_axis_zero(device, name):
    check(*pair(name, 0), ())


@pytest.mark.parametrize(
    "names",
    ["bool int32", "uint8 uint32", "int8 int32", "int64 int64", "float16 float16"],
)
def test_small_integers_widen_in_a_sum_only(names):
    x, total = (Tensor.ones(2, dtype=name) for name in names.split())
    assert x.sum().dtype is Tensor.einsum("i,i", x, x).dtype is total.dtype
    assert x.prod().dtype is x.max().dtype is (x @ x).dtype is x.dtype
    assert (x.argmax().dtype, x.sum(dtype="float64").dtype) == (dtypes.int32, dtypes.float64)


def test_half_floats_accumulate_in_float32(device):
    x = Tensor(np.full(3000, 30, np.float16))
    assert ((x / 30).sum().item(), x.mean().item(), x.var().item()) == (3000, 30, 0)
    assert Tensor([2**31 - 1] * 2).mean().item() == 2**31


def test_allclose_is_one_bool(device):
    x = Tensor([1.0, nan])
    assert [x.allclose(x).item(), x.allclose(x + 1e-6, equal_nan=True).item()] == [False, True]


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "softmin"])
def test_softmaxes_match_pytorch(device, name):
    ours, theirs = getattr(Tensor, name), getattr(F, name)
    check(ours, lambda x: theirs(x, -1), normal(3, 5) * 100)
    check(lambda x: ours(x, 0), lambda x: theirs(x, 0), (3, 5))
    check(lambda x: ours(x, 0), lambda x: theirs(x, 0), ())
    check(ours, lambda x: theirs(x, -1), (2, 0))
    assert ours(Tensor.ones(2).half(), dtype=dtypes.float32).dtype is dtypes.float32


def test_infinities_in_exponentials_match_pytorch(device):
    rows = [[-inf, 0.0], [-inf, -inf], [inf, 1.0], [nan, 1.0]]
    check(lambda x: [x.logsumexp(1), x.softmax(1), x.log_softmax(1)], None, rows, backward=False)


def test_layernorm_matches_pytorch(device):
    check(lambda x: x.layernorm(), lambda x: F.layer_norm(x, (4,)), (2, 3, 4))
    check(lambda x: x.layernorm((1, 2), 0.1), lambda x: F.layer_norm(x, (3, 4), eps=0.1), (2, 3, 4))


def test_batchnorm_matches_pytorch(device):
    def ours(x, weight, bias):
        variance, mean = x.var_mean((0, 2), correction=0)
        invstd = (variance + 1e-5).rsqrt()
        return x.batchnorm(weight, bias, mean, invstd), x.batchnorm(None, None, mean, invstd)

    def theirs(x, *affine):
        return [F.batch_norm(x, None, None, *given, training=True) for given in (affine, ())]

    check(ours, theirs, (2, 3, 4), (3,), (3,))


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, inf])
def test_normalize_matches_pytorch_also_at_zero(device, p):
    rows = [[1.0, -2.0, 0.0], [0.0, 0.0, 0.0], [3.0, 0.5, 4.0]]
    check(lambda x: x.normalize(p), lambda x: F.normalize(x, p), rows)


@pytest.mark.parametrize("name", ["sum", "prod", "max", "mean", "var", "argmin", "logsumexp"])
def test_a_symbolic_axis_reduces(device, name):
    values = normal(3, 7)
    for n, axis in [(2, 1), (7, 1), (5, None)]:
        ours, theirs = pair(name, axis) if name != "prod" or axis else (Tensor.prod, torch.prod)
        x = Tensor(values)[:, : Variable("n", 1, 7).bind(n)]
        assert_same(ours(x), theirs(torch.tensor(values[:, :n])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.sum(2), IndexError, r"axis 2.*\(2, 3\)"),
        (lambda x: x.sum((1, -1)), RuntimeError, "twice"),
        (lambda x: x.sum(0.5), TypeError, "float"),
        (lambda x: x[:0].max(0), IndexError, r"\(0, 3\)"),
        (lambda x: x[:0].argmin(), ValueError, r"\(0, 3\)"),
        (lambda x: x.batchnorm(None, None, x[:, 0], x[0]), RuntimeError, r"\(2,\).*\(2, 3\)"),
    ],
)
def test_bad_reductions_raise_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones(2, 3))
