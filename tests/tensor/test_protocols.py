import copy
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tinycore import Tensor, TinyJit, Variable, dtypes

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
COPIERS = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


def test_repr_shows_the_values(device):
    assert repr(Tensor([1, 2]) + 1) == f"Tensor([2, 3], dtype=dtypes.int32, device='{device}')"
    assert repr(Tensor(GRID, requires_grad=True)) == (
        "Tensor([[0., 1., 2.],\n"
        f"        [3., 4., 5.]], dtype=dtypes.float32, device='{device}', requires_grad=True)"
    )
    assert "shape=(2, 0)" in repr(Tensor.zeros(2, 0))
    assert "..., 1997, 1998, 1999], shape=(2000,)" in repr(Tensor(np.arange(2000)))


def test_repr_shows_the_shape_where_values_cannot_be_read():
    seen = []
    jitted = TinyJit(lambda x: seen.append(repr(x + 1)) or x * 2)
    assert [jitted(Tensor([1.0])).item() for _ in range(3)] == [2, 2, 2]
    assert len(seen) == 2 and all(text.startswith("Tensor(shape=(1,)") for text in seen)
    assert repr(Tensor(Variable("n", 0, 3))).startswith("Tensor(shape=()")


def test_one_element_converts_and_formats_as_a_number(device):
    x = Tensor([[-2.75]])
    assert (float(x), int(x), bool(x), f"{x:.1f}", f"{Tensor(7):03d}") == (
        -2.75,
        -2,
        True,
        "-2.8",
        "007",
    )
    assert not Tensor(0.0) and Tensor(float("nan"))
    assert f"{Tensor(1.5)}" == "1.5" and f"{Tensor([1, 2])}" == str(Tensor([1, 2]))
    assert "abc"[Tensor(1)] == "b" and list(range(Tensor(2))) == [0, 1]


def test_several_elements_are_not_a_number():
    for convert in (float, int, bool, "{:.2f}".format):
        for shape in [(2,), (0,)]:
            with pytest.raises(ValueError, match=rf"\({shape[0]},\)"):
                convert(Tensor.ones(shape))
    for x in (Tensor(1.0), Tensor([1, 2]), Tensor(True)):
        with pytest.raises(TypeError, match="integer tensor"):
            operator.index(x)


def test_iteration_gives_views_of_the_rows(device):
    x = Tensor(GRID)
    first, second = x
    first += second
    assert x.tolist() == [[3, 5, 7], [3, 4, 5]]
    assert [row.tolist() for row in reversed(x)] == x.tolist()[::-1]
    assert 7 in x and 6 not in x and "7" not in x and None not in x
    with pytest.raises(TypeError, match=r"shape \(\)"):
        iter(Tensor(1))


def test_numpy_reads_a_tensor_as_an_array(device):
    assert_array_equal(np.asarray(Tensor(GRID).T), GRID.T, strict=True)
    assert_array_equal(np.array(Tensor(GRID), np.int8), GRID.astype(np.int8), strict=True)
    assert_array_equal(np.sqrt(Tensor(GRID)), np.sqrt(GRID), strict=True)
    assert_array_equal(GRID[Tensor([1])], GRID[[1]], strict=True)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(Tensor(GRID), np.int8, copy=False)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "mod", "pow", "lt", "ge", "eq"])
@pytest.mark.parametrize("other", [GRID[1], np.float32(2), np.float64(2), np.int64(2)], ids=repr)
def test_numpy_operands_on_either_side_give_tensors(name, other):
    apply, x = getattr(operator, name), Tensor(GRID + 1, "PYTHON")
    for found, expected in [
        (apply(other, x), apply(other, GRID + 1)),
        (apply(x, other), apply(GRID + 1, other)),
    ]:
        assert isinstance(found, Tensor) and found.dtype in (dtypes.float32, dtypes.bool)
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-6)


def test_an_array_times_a_tensor_keeps_the_gradient(device):
    x = Tensor(GRID, requires_grad=True)
    (GRID.T @ (GRID * x)).sum().backward()
    assert_array_equal(x.grad.numpy(), GRID * GRID.sum(1, keepdims=True))


def test_data_is_a_typed_view_of_a_copy(device):
    data = Tensor(GRID).T.data()
    assert (data.format, data.readonly, data.tolist()) == ("f", True, GRID.T.tolist())
    assert Tensor([1.0], dtype="bfloat16").data().tolist() == [0x3F80]
    assert bytes(Tensor.zeros(0, 2).data()) == b""


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_has_the_values_and_aliases_nothing(device, copier):
    base = Tensor(GRID)
    for x, expected in [(base, GRID), (base * 2, GRID * 2), (base.T[1:], GRID.T[1:])]:
        twin, other = copier(x), copier(x)
        other.assign(other + 1).realize()
        assert (twin.device, x.tolist()) == (device, expected.tolist())
        before = x.clone()
        x.assign(x + 5).realize()
        assert_array_equal(twin.numpy(), expected, strict=True)
        x.assign(before)
    assert copier(Tensor(3)).item() == 3 and copier(Tensor.zeros(0, 2)).shape == (0, 2)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_keeps_its_marks_and_has_a_gradient_of_its_own(copier):
    x = Tensor(GRID, requires_grad=True)
    twin = copier(x)
    (twin * 3).sum().backward()
    assert x.grad is None and (twin.grad.numpy() == 3).all()
    assert copier(x * 2).requires_grad and not copier(Tensor(GRID)).requires_grad
    assert x.is_param and not copier(x.is_param_(False)).is_param


@pytest.mark.parametrize("copier", COPIERS[1:])
def test_a_deep_copy_keeps_gradients_and_tied_weights(copier):
    x = Tensor(GRID, requires_grad=True)
    (x * x).sum().backward()
    first, second = copier([x, x])
    assert first is second and first.grad is not x.grad
    assert_array_equal(first.grad.numpy(), 2 * GRID)


@pytest.mark.parametrize("dtype", dtypes.all, ids=repr)
def test_every_dtype_survives_every_pickle_protocol(dtype):
    x = Tensor([0, 1, 3], dtype=dtype)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        twin = pickle.loads(pickle.dumps(x, protocol))
        assert (twin.dtype, twin.tolist()) == (dtype, x.tolist())


def test_a_pickle_of_another_version_is_refused():
    state = Tensor([1]).__getstate__() | {"version": 99}
    with pytest.raises(ValueError, match="version 99"):
        Tensor.__new__(Tensor).__setstate__(state)
