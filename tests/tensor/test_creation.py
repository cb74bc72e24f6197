import numpy as np
import pytest
import torch
from oracle import assert_same

from tinycore import Tensor, Variable, dtypes

MADE = {
    "zeros": lambda lib: lib.zeros(2, 3),
    "ones": lambda lib: lib.ones((0, 3)),
    "full": lambda lib: lib.full((2,), -1.5),
    "full with no axes": lambda lib: lib.full((), True),
    "arange": lambda lib: lib.arange(5),
    "arange down": lambda lib: lib.arange(7, -4, -3),
    "arange of floats": lambda lib: lib.arange(-1, 1, 0.3),
    "arange of nothing": lambda lib: lib.arange(0),
    "arange of large integers": lambda lib: lib.arange(2**53, 2**53 + 3),
    "arange across int32": lambda lib: lib.arange(-(2**31), 2**31, 2**30),
    "linspace": lambda lib: lib.linspace(-2, 5, 6),
    "linspace of one": lambda lib: lib.linspace(3, 5, 1),
    "linspace of nothing": lambda lib: lib.linspace(3, 5, 0),
    "eye": lambda lib: lib.eye(3),
    "wide eye": lambda lib: lib.eye(2, 4),
}


@pytest.mark.parametrize("name", MADE)
def test_creation_matches_pytorch(device, name):
    assert_same(MADE[name](Tensor), MADE[name](torch), rtol=1e-6, atol=1e-6)


def test_linspace_has_exact_ends_and_truncates_integers(device):
    ends = Tensor.linspace(0.1, 0.7, 23).numpy()[[0, -1]]
    assert ends.tolist() == np.float32([0.1, 0.7]).tolist()
    for steps in (0, 1, 6, 7):
        expected = torch.linspace(-3, 9, steps, dtype=torch.int32)
        assert_same(Tensor.linspace(-3, 9, steps, "int32"), expected)


def test_default_dtypes_follow_the_values():
    assert Tensor.full((1,), 1).dtype is dtypes.int32
    assert Tensor.full((1,), 2**40).dtype is dtypes.int64
    assert Tensor.arange(3).dtype is dtypes.int32
    assert (
        Tensor.arange(3.0).dtype is Tensor.empty(1).dtype is Tensor.eye(1).dtype is dtypes.float32
    )


def test_like_keeps_shape_dtype_and_device():
    x = Tensor([[1, 2]], dtype=dtypes.int8, device="PYTHON")
    for made, value in [
        (x.zeros_like(), 0),
        (x.ones_like(), 1),
        (x.full_like(3), 3),
        (x.empty_like(), 0),
    ]:
        assert (made.dtype, made.device, made.tolist()) == (dtypes.int8, "PYTHON", [[value] * 2])
    assert x.ones_like(dtype=dtypes.half, requires_grad=True).requires_grad


@pytest.mark.parametrize("make", [Tensor.zeros, Tensor.empty, Tensor.arange])
def test_equal_creations_are_written_apart(device, make):
    first, second = make(3), make(3)
    before = second.tolist()
    first[1] = 9
    assert (first.tolist(), second.tolist()) == ([before[0], 9, before[2]], before)


def test_sizes_and_values_may_be_symbolic(device):
    for value in (0, 3):
        n = Variable("n", 0, 5).bind(value)
        assert Tensor.arange(n).tolist() == list(range(value))
        assert Tensor.arange(n, n + 4, 2).tolist() == [value, value + 2]
        assert Tensor.arange(n, 0, -2).tolist() == list(range(value, 0, -2))
        assert Tensor.full((n, 2), n).tolist() == [[value] * 2] * value
        assert Tensor.eye(n).sum().item() == value


def test_from_blob_shares_the_memory(device):
    array = np.arange(6, dtype=np.int32)
    x = Tensor.from_blob(array.ctypes.data, (2, 3), dtype=dtypes.int32)
    array[0] = 7
    assert (x + 1).tolist() == [[8, 2, 3], [4, 5, 6]]
    x[1].assign(0).realize()
    assert array.tolist() == [7, 1, 2, 0, 0, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Tensor.zeros(2, -1), RuntimeError, "negative"),
        (lambda: Tensor.zeros(2.5), TypeError, "2.5"),
        (lambda: Tensor.full((2,), "a"), TypeError, "str"),
        (lambda: Tensor.arange(0, 3, 0), RuntimeError, "step"),
        (lambda: Tensor.arange(float("inf")), RuntimeError, "inf"),
        (lambda: Tensor.arange(300, dtype=dtypes.int8), OverflowError, "299"),
        (lambda: Tensor.linspace(0, 1, -1), ValueError, "negative"),
        (lambda: Tensor.linspace(0, 1, 2, dtypes.bool), RuntimeError, "bool"),
        (lambda: Tensor.eye(-1), ValueError, "negative"),
        (lambda: Tensor.from_blob(0, (2,)), ValueError, "address"),
    ],
)
def test_bad_creation_raises_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
