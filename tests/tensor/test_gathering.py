import numpy as np
import pytest
import torch
from oracle import assert_same, check, normal

from tinycore import Tensor, TinyJit, dtypes

REPEATING = np.array([[2, 0, 2], [2, 1, 0]])
DISTINCT = np.array([[2, 0, 1], [0, 1, 2]])


@pytest.mark.parametrize(
    ("shape", "dim", "index"),
    [
        ((3, 4), 0, REPEATING),
        ((3, 4), -1, REPEATING),
        ((2, 3, 4), 1, REPEATING[None]),
        ((3, 4), 1, REPEATING[:, :0]),
        ((), 0, np.array(0)),
        ((3,), 0, np.array(2)),
    ],
)
def test_gather_is_pytorchs(device, shape, dim, index):
    check(lambda x, at: x.gather(dim, at), None, shape, index)


@pytest.mark.parametrize("dim", [0, -1])
def test_scatter_is_pytorchs(device, dim):
    check(lambda x, at, src: x.scatter(dim, at, src), None, (3, 4), DISTINCT, (2, 3))
    check(
        lambda x, at, src: x.scatter(dim, at, src), None, (3, 4), REPEATING, (3, 5), backward=False
    )
    check(lambda x, at: x.scatter(dim, at, 1.5), None, (3, 4), REPEATING)
    check(lambda x, at, src: x.scatter(dim, at, src), None, (), np.array(0), ())
    check(lambda x, at: x.scatter(dim, at, 1.5), None, (3, 4), REPEATING[:0])


@pytest.mark.parametrize("reduce", ["add", "multiply"])
def test_scatter_can_add_or_multiply(device, reduce):
    check(
        lambda x, at: x.scatter(1, at, 3.0, reduce=reduce), None, (3, 4), REPEATING, backward=False
    )


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
def test_scatter_reduce_is_pytorchs(device, reduce, include_self):
    def combined(x, at, src):
        return x.scatter_reduce(1, at, src, reduce, include_self=include_self)

    check(combined, None, (3, 4), REPEATING, [[2.0, 0.0, 2.0], [-1.0, 3.0, 0.5]])
    if reduce != "mean" and device == "PYTHON":
        check(combined, None, np.arange(8).reshape(2, 4) - 3, REPEATING, REPEATING * 3 - 2)
        check(combined, None, normal(2, 4) > 0, REPEATING, REPEATING > 1)


def test_scatter_reduce_sums_halves_in_float32_and_averages_integers_as_floats(device):
    at, half = Tensor.zeros(300, dtype="int32"), {"dtype": "bfloat16"}
    total = Tensor.zeros(1, **half).scatter_reduce(0, at, Tensor.ones(300, **half), "sum")
    assert (total.dtype, total.tolist()) == (dtypes.bfloat16, [300])
    assert Tensor([1, 5]).scatter_reduce(0, at[:1], Tensor([2]), "mean").tolist() == [1.5, 5]


def test_scatter_leaves_its_base_alone_and_drops_what_is_out_of_range(device):
    x, at = Tensor([1, 2, 3]).realize(), Tensor([-1, 1, 3])
    first, second = x.scatter(0, at, 7), x.scatter(0, at, 8)
    first.realize(second)
    assert (x.tolist(), first.tolist(), second.tolist()) == ([1, 2, 3], [1, 7, 3], [1, 8, 3])
    assert x.gather(0, at).tolist() == [0, 2, 0]


@pytest.mark.parametrize(
    "x",
    [normal(2, 3, 4) > 0, [0.0, -0.0, np.nan, 0.5], [0, 0], np.zeros((2, 0)), 3, 0],
    ids=["mask", "floats", "none", "empty", "scalar", "zero"],
)
def test_nonzero_is_pytorchs(device, x):
    check(lambda x: x.nonzero(), None, x)


@pytest.mark.parametrize("size", [0, 2, 6])
def test_nonzero_with_a_size_cuts_or_fills(device, size):
    check(
        lambda x: x.nonzero(size, fill_value=-7),
        lambda x: torch.nonzero_static(x, size=size, fill_value=-7),
        REPEATING,
    )


@pytest.mark.parametrize(
    ("shape", "mask_shape"), [((3, 4), (3, 4)), ((3, 1), (2, 1, 4)), ((0, 4), (4,)), ((), ())]
)
def test_masked_select_is_pytorchs(device, shape, mask_shape):
    check(lambda x, mask: x.masked_select(mask), None, shape, normal(*mask_shape) > 0)


def test_selections_with_a_size_replay(device):
    select = TinyJit(lambda x: (x.masked_select(x > 0, 3, fill_value=-1), (x > 0).nonzero(3)))
    for x in normal(5, 6):
        values, positions = select(Tensor(x))
        assert_same(values, np.append(x[x > 0], [-1] * 3)[:3])
        assert_same(positions[:, 0], np.append(np.flatnonzero(x > 0), [0] * 3)[:3])
    assert Tensor.ones(0).masked_select(Tensor(True), 2, 5).tolist() == [5, 5]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, at: x.gather(2, at), IndexError, "axis 2"),
        (lambda x, at: x.gather(0, at[0]), RuntimeError, r"\(3,\).*\(2, 3\)"),
        (lambda x, at: x[:1].gather(1, at), RuntimeError, r"\(2, 3\).*\(1, 3\)"),
        (lambda x, at: x.gather(0, x), TypeError, "float32"),
        (lambda x, at: x.gather(0, [[0]]), TypeError, "list"),
        (lambda x, at: x.scatter(1, at, at), RuntimeError, "int64 into dtypes.float32"),
        (lambda x, at: x.scatter(1, at, x[:1]), RuntimeError, r"\(1, 3\)"),
        (lambda x, at: x.scatter(1, at, 1, reduce="sum"), ValueError, "'sum'"),
        (lambda x, at: x.scatter_reduce(1, at, x, "max"), ValueError, "amax"),
        (lambda x, at: x.masked_select(at), TypeError, "bools"),
        (lambda x, at: x.masked_select(x.T > 0), RuntimeError, r"\(3, 2\)"),
        (lambda x, at: x.nonzero(-1), ValueError, "negative"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones(2, 3), Tensor(REPEATING))
