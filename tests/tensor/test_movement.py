import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracle import check, normal

from tinycore import Context, Tensor, TinyJit, Variable, dtypes

VIEWS = {
    "reshape": (lambda x: x.reshape(4, -1), None),
    "view": (lambda x: x.view((3, 8)), None),
    "reshape keeps None": (lambda x: x.reshape(None, 12), lambda x: x.reshape(2, 12)),
    "permute": (lambda x: x.permute(2, 0, -2), None),
    "transpose": (lambda x: x.transpose(-1, 0), None),
    "T": (lambda x: x.T, lambda x: x.transpose(0, 1)),
    "expand": (lambda x: x[:, :1].expand(2, -1, 5, 4), None),
    "shrink": (lambda x: x.shrink((None, (1, 3), (0, 1))), lambda x: x[:, 1:3, :1]),
    "shrink_to": (lambda x: x.shrink_to(1, None, 2), lambda x: x[:1, :, :2]),
    "flip": (lambda x: x.flip((0, -1)), None),
    "squeeze": (lambda x: [x[:1, :, :1].squeeze(), x[:1].squeeze(1), x[:1].squeeze(0)], None),
    "unsqueeze": (lambda x: x.unsqueeze(-1).unsqueeze(1), None),
    "flatten": (lambda x: x.transpose(0, 2).flatten(1), None),
    "unflatten": (lambda x: x.unflatten(-1, (2, -1)), None),
    "split by size": (lambda x: x.split(3, 2), None),
    "split by sizes": (lambda x: x.split([1, 0, 2], 1), None),
    "chunk": (lambda x: x.chunk(3, -1), None),
    "unfold": (lambda x: [x.unfold(2, 2, 1), x.unfold(1, 1, 2), x.flatten().unfold(0, 5, 3)], None),
    "index": (lambda x: x[-1, None, ..., 1::2], None),
    "backwards": (lambda x: x[:, ::-2], lambda x: x.flip(1)[:, ::2]),
    "rearrange": (
        lambda x: x.rearrange("a b (c d) -> (d a) 1 c b", d=2),
        lambda x: x.reshape(2, 3, 2, 2).permute(3, 0, 2, 1).reshape(4, 1, 2, 3),
    ),
    "rearrange an ellipsis": (
        lambda x: [x.rearrange("... c -> c (...)"), x.rearrange("a b c ... -> ... c () b a")],
        lambda x: [x.reshape(6, 4).T, x.permute(2, 1, 0)[:, None]],
    ),
    "no axes": (lambda x: x[0, 0, 0].flatten().squeeze(0).transpose(0, -1).flip(0), None),
    "no elements": (lambda x: [*x[:0].chunk(2), x[:, 3:].reshape(-1, 4), *x[:0].split(2)], None),
}


@pytest.mark.parametrize("name", VIEWS)
def test_movement_matches_pytorch(device, name):
    check(*VIEWS[name], (2, 3, 4))


def test_every_slice_of_a_short_axis_matches_numpy():
    values, bounds = np.arange(4), [None, -6, -4, -1, 0, 2, 3, 6]
    x = Tensor(values, device="PYTHON")
    for key in itertools.starmap(slice, itertools.product(bounds, bounds, [1, 2, -1, -3, 10**20])):
        assert x[key].tolist() == values[key].tolist(), key


def test_sizes_count_elements_and_bytes():
    x = Tensor.zeros(2, 3, dtype=dtypes.int16)
    assert (x.size(), x.size(-1), x.numel(), len(x)) == ((2, 3), 3, 6, 2)
    assert (x.element_size(), x.nbytes()) == (2, 12)


ALIASES = {
    "slice": lambda x: x[1:, ::-2],
    "reshape": lambda x: x.reshape(2, 6)[1],
    "transpose": lambda x: x.T[2],
}


@pytest.mark.parametrize("name", ALIASES)
def test_a_write_through_a_view_reaches_its_base(device, name):
    expected = normal(3, 4)
    x = Tensor(expected)
    ALIASES[name](x).assign(7)
    ALIASES[name](expected)[...] = 7
    assert_array_equal(x.numpy(), expected)


COPIES = {
    "flip": lambda x: x.flip(0),
    "empty pad": lambda x: x.pad((0, 0)),
    "crop": lambda x: x.pad((-1, 0)),
    "cat": lambda x: x.cat(),
    "stack": lambda x: x.stack(),
    "repeat": lambda x: x.repeat(1, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(1),
    "roll": lambda x: x.roll(0),
    "diagonal": lambda x: x.diagonal(),
    "meshgrid": lambda x: x[0].meshgrid(x[1])[0],
    "sum of no axes": lambda x: x.sum(()),
    "einsum": lambda x: Tensor.einsum("ij->ji", x),
    "power": lambda x: x**1,
    "plus": lambda x: +x,
    "interpolate": lambda x: x.interpolate((2,)),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_write_to_any_other_result_leaves_the_source(name):
    x = Tensor([[1.0, 2.0], [3.0, 4.0]], device="PYTHON")
    COPIES[name](x).assign(0).realize()
    assert x.tolist() == [[1, 2], [3, 4]]


def test_assign_broadcasts_data_of_any_kind(device):
    x = Tensor.zeros(2, 2)
    assert x.assign([1, 2]).tolist() == [[1, 2], [1, 2]]
    assert x.assign(np.array([[[3.0], [4.0]]])).tolist() == [[3, 3], [4, 4]]
    assert x.assign(Tensor([5.0, 6.0], device="PYTHON")).tolist() == [[5, 6], [5, 6]]
    assert (x.dtype, x.device) == (dtypes.float32, device)


def test_assign_cuts_history_and_setitem_keeps_it(device):
    weight = Tensor([1.0, 2.0], requires_grad=True)
    assert not Tensor.zeros(2).assign(weight * 2).requires_grad

    def written(x, y):
        x = x * 2
        x[1, ::2] = y
        x[0] *= x[1].clone()
        return x

    check(written, None, (2, 3), (2,))


def test_replace_writes_in_place_when_it_can_and_rebinds_otherwise(device):
    x = Tensor([1.0, 2.0]).realize()
    view = x[1:]
    x.replace(Tensor([3.0, 4.0]))
    assert view.tolist() == [4]
    source = Tensor([5, 6])
    x.replace(source)
    source.assign(0).realize()
    assert (x.dtype, x.tolist(), view.tolist()) == (dtypes.int32, [5, 6], [4])


def test_to_moves_a_parameter_with_its_gradient():
    x = Tensor([1.0, 2.0], device="PYTHON", requires_grad=True)
    (x * x).sum().backward()
    assert x.to_("CPU") is x
    assert (x.device, x.grad.device, x.requires_grad) == ("CPU", "CPU", True)
    assert (x.tolist(), x.grad.tolist()) == ([1, 2], [2, 4])


SYMBOLIC = {
    "head": lambda x, n: x[:, :n],
    "tail": lambda x, n: x[:, n:],
    "last": lambda x, n: x[:, -n:],
    "one": lambda x, n: x[:, n - 1 : n],
    "index": lambda x, n: x[:, -n],
    "strided": lambda x, n: x[:, :n:2],
    "backwards": lambda x, n: x[:, n - 1 :: -2],
    "fixed bounds on a symbolic axis": lambda x, n: x[:, :n][:, -3:][:, :2],
    "last of a symbolic axis": lambda x, n: x[:, :n][:, -1],
    "flatten": lambda x, n: x[:, :n].T.reshape(-1),
    "reshape": lambda x, n: x[:, :n].reshape(2, 2, -1).reshape(-1, 4),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_views_match_numpy(device, name):
    values = normal(4, 6)
    for n in (1, 4, 6):
        result = SYMBOLIC[name](Tensor(values), Variable("n", 1, 9).bind(n))
        assert_array_equal(result.numpy(), SYMBOLIC[name](values, n), strict=True)


def test_a_cache_takes_a_symbolic_span_and_refuses_one_that_overflows(device):
    cache, expected, fresh = Tensor.zeros(2, 8).realize(), np.zeros((2, 8)), normal(2, 8)
    source = Tensor(fresh)

    @TinyJit
    def append(position, count):
        cache[:, position : position + count] = source[:, :count]
        return cache[:, : position + count].sum(1)

    def bound(position, count):
        return Variable("position", 0, 7).bind(position), Variable("count", 1, 8).bind(count)

    for position, count in [(0, 3), (3, 1), (4, 2), (6, 2)]:
        expected[:, position : position + count] = fresh[:, :count]
        total = append(*bound(position, count)).numpy()
        np.testing.assert_allclose(total, expected[:, : position + count].sum(1), rtol=1e-5)
    with pytest.raises(IndexError, match="6 to 9"):
        append(*bound(6, 3))
    assert_array_equal(cache.numpy(), expected)


def test_unfold_of_a_scalar_matches_pytorch():
    with Context(DEV="PYTHON"):
        check(lambda x: x.unfold(0, 1, 1), None, 2.0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.reshape(4, 2), RuntimeError, r"\(2, 3\).*\(4, 2\)"),
        (lambda x: x.reshape(4, -1), ValueError, r"\(2, 3\).*\(4, -1\)"),
        (lambda x: x.reshape(-1, -1), ValueError, "reshaped"),
        (lambda x: x.reshape(-2, -3), ValueError, "reshaped"),
        (lambda x: x[:0].reshape(0, -1), ValueError, "reshaped"),
        (lambda x: x.reshape(2.0, 3), TypeError, "2.0"),
        (lambda x: x.expand(4, 3), RuntimeError, r"\(2, 3\).*\(4, 3\)"),
        (lambda x: x.expand(-1, 2, 3), RuntimeError, "broadcast"),
        (lambda x: x.permute(0, 0), RuntimeError, "twice"),
        (lambda x: x.permute(0), ValueError, "order"),
        (lambda x: x.transpose(0, 2), IndexError, r"axis 2.*\(2, 3\)"),
        (lambda x: x.flatten(1, 0), RuntimeError, "after"),
        (lambda x: x.shrink(((0, 3), None)), ValueError, r"\(2, 3\)"),
        (lambda x: x.shrink(((1, 0), None)), ValueError, r"\(2, 3\)"),
        (lambda x: x.split([1, 1], 1), RuntimeError, "add up"),
        (lambda x: x.split(0), RuntimeError, "size 0"),
        (lambda x: x.chunk(0), RuntimeError, "positive"),
        (lambda x: x.unfold(1, 4, 1), RuntimeError, "windows"),
        (lambda x: x[2], IndexError, r"index 2.*\(2, 3\)"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: x[..., ...], IndexError, "ellipsis"),
        (lambda x: x[::0], ValueError, "zero"),
        (lambda x: x[: Variable("n", 0, 9).bind(3)], IndexError, "out of range"),
        (lambda x: x[Variable("n", 0, 9).bind(2)], IndexError, "out of range"),
        (lambda x: len(x[0, 0]), TypeError, "len"),
        (lambda x: x.assign(Tensor.zeros(3, 2)), RuntimeError, r"\(3, 2\).*\(2, 3\)"),
        (lambda x: x.assign(Tensor([1, 2, 3])), RuntimeError, "int32.*float32"),
        (lambda x: x.expand(2, 2, 3).assign(0), RuntimeError, "expanded"),
        (lambda x: x.replace(x.T), RuntimeError, r"\(2, 3\).*\(3, 2\)"),
        (lambda x: x.rearrange("a b -> a"), ValueError, "each side"),
        (lambda x: x.rearrange("a b c -> a b c"), ValueError, r"\(2, 3\)"),
        (lambda x: x.rearrange("a (b c) -> a b c"), ValueError, "b, c"),
        (lambda x: x.rearrange("a (b c) -> a b c", b=2), ValueError, r"\(2, 3\)"),
        (lambda x: x.rearrange("a (b -> a b"), ValueError, "parenthesis"),
        (lambda x: x.rearrange("a b -> b a", c=1), ValueError, "no axis c"),
    ],
)
def test_bad_movement_raises_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.zeros(2, 3))
