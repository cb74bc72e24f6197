import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import s_
from numpy.testing import assert_array_equal
from oracle import assert_same, check, normal

from tinycore import GlobalCounters, Tensor, TinyJit, Variable
from tinycore.tensor.trace import JitError

SHAPE = (3, 4, 5)
ROWS, COLUMN = np.array([-1, 0, 1]), np.array([[3], [-4]])
MASK = normal(*SHAPE) > 0
KEYS = {
    "rows": ROWS,
    "no axes": np.array(-1),
    "none": np.array([], np.int32),
    "middle axis": s_[1:, COLUMN, ::2],
    "neighbours": s_[:, COLUMN, ROWS],
    "apart": s_[ROWS, 1:3, COLUMN],
    "apart by a new axis": s_[:, COLUMN, None, ROWS],
    "an int goes first": s_[1, :, ROWS],
    "an int between": s_[ROWS, 2, ROWS],
    "ellipsis": s_[None, ..., ROWS],
    "whole mask": MASK,
    "leading mask": MASK[:, :, 0],
    "inner mask": s_[1:, MASK[0, :, 0], 2:],
    "mask and rows": s_[ROWS, :, np.array([True, False, True, True, False])],
    "false mask": np.zeros(3, bool),
    "true": s_[:, True],
    "false": False,
}


def converted(key, convert):
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(convert(x) if isinstance(x, np.ndarray) else x for x in parts)


@pytest.mark.parametrize("name", KEYS)
def test_reading_and_its_gradient_are_pytorchs(device, name):
    ours, theirs = (converted(KEYS[name], kind) for kind in (Tensor, torch.tensor))
    check(lambda x: x[ours], lambda x: x[theirs], SHAPE)


@pytest.mark.parametrize("name", KEYS)
def test_arrays_and_lists_choose_as_tensors_do(name):
    x, key = normal(*SHAPE), KEYS[name]
    expected = torch.tensor(x)[converted(key, torch.tensor)]
    assert_same(Tensor(x, "PYTHON")[key], expected)
    assert_same(Tensor(x, "PYTHON")[converted(key, np.ndarray.tolist)], expected)


@pytest.mark.parametrize("name", KEYS)
def test_writing_and_its_gradients_are_pytorchs(device, name):
    def writer(kind):
        def write(x, value):
            x = x * 2
            x[converted(KEYS[name], kind)] = value
            return x

        return write

    selected = tuple(torch.zeros(SHAPE)[converted(KEYS[name], torch.tensor)].shape)
    check(writer(Tensor), writer(torch.tensor), SHAPE, selected)
    if device == "PYTHON":
        check(writer(Tensor), writer(torch.tensor), SHAPE, ())


@st.composite
def keys_for(draw, shape):
    """With no ints, since NumPy places the result of those otherwise than PyTorch."""
    length = draw(st.integers(0, 4))
    key = []
    for size in shape:
        key += [None] * draw(st.booleans())
        positions = st.lists(st.integers(-size, size - 1), min_size=length, max_size=length)
        key.append(draw(st.slices(size) | positions.map(lambda x: np.array(x, np.int32))))
    return tuple(key)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(keys_for((5, 2, 4)))
def test_any_key_on_a_view_reads_and_writes_as_in_numpy(key):
    expected = normal(*SHAPE)
    x = Tensor(expected, "PYTHON")
    ours, theirs = x.permute(2, 0, 1)[:, ::-2], expected.transpose(2, 0, 1)[:, ::-2]
    our_key = converted(key, lambda positions: Tensor(positions, "PYTHON"))
    assert_array_equal(ours[our_key].numpy(), theirs[key], strict=True)
    ours[our_key] = theirs[key] = normal(*theirs[key].shape, seed=1)
    assert_array_equal(x.numpy(), expected)


def test_a_chosen_copy_aliases_nothing(device):
    x = Tensor([1, 2, 3])
    chosen = x[[0, 1, 2]]
    chosen[0], x[[1]] = 7, 8
    assert (x.tolist(), chosen.tolist()) == ([1, 8, 3], [7, 2, 3])


def test_the_last_write_to_a_place_stays_and_gets_the_gradient(device):
    x, values = Tensor.ones(4, 2).realize(), Tensor(normal(2, 3, 2), requires_grad=True)
    x[Tensor([[3, 0, 3], [0, -1, 0]])] = values
    expected = np.ones((4, 2), np.float32)
    expected[[3, 0]] = values.numpy()[1, 1:]
    x.sum().backward()
    assert_array_equal(x.numpy(), expected)
    assert values.grad[..., 0].tolist() == [[0, 0, 0], [0, 1, 1]]


def test_a_write_reads_the_old_values_of_its_target(device):
    x = Tensor([1, 2, 3, 0]).realize()
    before, view = x + 0, x[2:]
    x[x] = x
    x[[0, 0, 3]] += 10
    x[Tensor([3, 2, 1, 0])] = x
    assert (x.tolist(), view.tolist(), before.tolist()) == ([13, 2, 1, 10], [1, 10], [1, 2, 3, 0])


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint8", "uint64"])
def test_a_position_out_of_range_reads_zero_and_writes_nothing(device, dtype):
    limits = np.iinfo(dtype)
    positions = Tensor([1, 3, limits.max, limits.min or 100, min(2**32, limits.max)], dtype=dtype)
    x = Tensor([1, 2, 3, 4, 5]).realize()
    assert x[1:4][positions].tolist() == [3, 0, 0, 0, 0]
    x[1:4][positions] = 9
    assert x.tolist() == [1, 2, 9, 4, 5]
    assert Tensor.zeros(0, 2)[positions].tolist() == [[0, 0]] * 5


def test_a_gather_is_one_kernel(device):
    x, rows = Tensor(normal(6, 5)).realize(), Tensor([4, -1]).realize()
    for lazy in (x[rows], x[1:, rows] * 2, x[rows, rows], x.gather(1, rows[None])):
        GlobalCounters.reset()
        lazy.realize()
        assert GlobalCounters.kernel_count == 1


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T[1:].T[5:]])
def test_an_indexed_write_touches_only_its_elements(device, view):
    x, rows = Tensor(np.zeros((1000, 4), np.float32)).realize(), Tensor([7, 300]).realize()
    view(x)[rows] = 1.0
    buffer = x._value.home
    GlobalCounters.reset()
    x.realize()
    assert GlobalCounters.kernel_count == 1 and GlobalCounters.global_ops < 500
    assert x._value.buffer is buffer
    assert x.sum().item() == 2 * view(x).shape[1]


def test_masked_and_indexed_writes_replay(device):
    table = Tensor.zeros(4, 2).realize()

    @TinyJit
    def step(x, row):
        x = x.clone()
        x[x < 0] = 0
        x[x[:, 0] > 1] = Tensor([5.0, 6.0])
        table[row] = x.sum(0)

    expected = np.zeros((4, 2), np.float32)
    for row, x in enumerate(normal(4, 3, 2) * 2):
        step(Tensor(x), Tensor([row]))
        expected[row] = np.where(x[:, :1] > 1, [5, 6], x.clip(0)).sum(0)
    assert_same(table, expected)


def test_a_shape_that_depends_on_a_mask_cannot_be_captured():
    positive = TinyJit(lambda x: x[x > 0])
    with pytest.raises(JitError, match="`size`"):
        for _ in range(2):
            positive(Tensor([1.0]))


def test_symbolic_sizes_and_positions_mix_with_tensors(device):
    x, size = normal(6, 3), Variable("size", 1, 5).bind(4)
    head = Tensor(x)[:size]
    assert_same(head[Tensor([-1, 0])], x[[3, 0]])
    assert_same(head[:, [2, 0]], x[:4, [2, 0]])
    assert_same(Tensor(x)[size, [2, 0]], x[4, [2, 0]])
    assert_same(head[head > 0], x[:4][x[:4] > 0])


def test_a_tensor_with_no_axes_takes_masks(device):
    x = Tensor(3.0)
    assert (x[x > 0].tolist(), x[x < 0].tolist()) == ([3], [])
    x[x > 0] = 4
    x.reshape(1)[[0]] += 1
    assert x.item() == 5


def test_a_written_value_is_cast_and_may_be_host_data(device):
    x = Tensor([0, 0, 0, 0])
    x[[0, 1]], x[[2]], x[(3,),] = [1.9, -2.9], Tensor([[3.5]]), np.float64(4)
    assert x.tolist() == [1, -2, 3, 4]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (lambda: [0, 2], r"index 2 .* axis 0 of \(2, 3\)"),
        (lambda: s_[:, np.array([-4])], "index -4 .* axis 1"),
        (lambda: s_[[0], [0], [0]], "too many"),
        (lambda: s_[..., [0], ...], "one ellipsis"),
        (lambda: s_[[0, 1], [0, 1, 2]], r"\(2,\), \(3,\)"),
        (lambda: Tensor([True, False, True]), r"mask of shape \(3,\).*\(2, 3\)"),
        (lambda: Tensor([0.0]), "float32"),
        (lambda: [Tensor(0)], "stack"),
        (lambda: [[0], [0, 1]], "differ in length"),
        (lambda: 0.5, "0.5"),
        (lambda: "a", "'a'"),
    ],
)
def test_a_bad_key_is_an_index_error(key, message):
    with pytest.raises(IndexError, match=message):
        Tensor.ones(2, 3)[key()]
    with pytest.raises(IndexError, match=message):
        Tensor.ones(2, 3)[key()] = 0


def test_a_bad_write_raises_and_changes_nothing():
    x = Tensor([1, 2, 3])
    with pytest.raises(RuntimeError, match=r"\(3,\).*\(2,\)"):
        x[x > 1] = [7, 8, 9]
    with pytest.raises(RuntimeError, match="expanded"):
        x.expand(2, 3)[[0]] = 0
    with pytest.raises(TypeError, match="deleted"):
        del x[0]
    assert x.tolist() == [1, 2, 3]
