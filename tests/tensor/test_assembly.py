from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, check, normal

from tinycore import Tensor, TinyJit, Variable, dtypes


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 2, 2, 0), (-1, 2, 1, -1)])
def test_pad_matches_pytorch(device, mode, padding):
    check(lambda x: x.pad(padding, mode), lambda x: F.pad(x, padding, mode), (2, 3, 4))


ASSEMBLED = {
    "pad in pairs": (
        lambda x: x.pad(((1, 0), None, (-1, 2)), value=-inf),
        lambda x: F.pad(x, (-1, 2, 0, 0, 1, 0), value=-inf),
    ),
    "pad of nothing": (
        lambda x: x[..., :0].pad((1, 1), value=2),
        lambda x: F.pad(x[..., :0], (1, 1), value=2),
    ),
    "pad_to": (
        lambda x: x.pad_to(3, None, 5, value=1),
        lambda x: F.pad(x, (0, 1, 0, 0, 0, 1), value=1),
    ),
    "cat": (
        lambda x: x.cat(x[:, :0], x[:, 1:] * 2, dim=-2),
        lambda x: torch.cat([x, x[:, 1:] * 2], -2),
    ),
    "cat of a list": (lambda x: Tensor.cat([x, -x]), lambda x: torch.cat([x, -x])),
    "stack": (lambda x: x.stack(-x, x, dim=-1), lambda x: torch.stack([x, -x, x], -1)),
    "stack of scalars": (
        lambda x: x.sum().stack(x[0, 0, 0]),
        lambda x: torch.stack([x.sum(), x[0, 0, 0]]),
    ),
    "repeat": (lambda x: [x.repeat(2, 1, 2, 3), x.repeat(1, 0, 1)], None),
    "repeat the last axes": (lambda x: x.repeat(2), lambda x: x.repeat(1, 1, 2)),
    "repeat_interleave": (lambda x: [x.repeat_interleave(2), x.repeat_interleave(3, -2)], None),
    "roll": (lambda x: [x.roll(5), x.roll((-1, 7), (2, 1)), x[:0].roll(1, 0)], None),
    "triangles": (lambda x: [x.tril(), x.triu(1), x.tril(-1), x.triu(-9)], None),
    "diag": (lambda x: [x[0, 0].diag(), x[0].diag()], None),
    "diagonal": (
        lambda x: [x.diagonal(), x.diagonal(1, 1, 2), x.diagonal(-1, 2, 0), x.diagonal(7)],
        None,
    ),
}


@pytest.mark.parametrize("name", ASSEMBLED)
def test_assembly_matches_pytorch(device, name):
    check(*ASSEMBLED[name], (2, 3, 4))


@pytest.mark.parametrize("indexing", ["ij", "xy"])
def test_meshgrid_matches_pytorch(device, indexing):
    check(
        lambda *vectors: Tensor.meshgrid(*vectors, indexing=indexing),
        lambda *vectors: torch.meshgrid(*vectors, indexing=indexing),
        (2,),
        (3,),
        (),
    )


def test_one_hot_matches_pytorch_and_ignores_labels_out_of_range(device):
    check(lambda x: x.one_hot(4), lambda x: F.one_hot(x.long(), 4), [[0, 3], [2, 2]])
    assert Tensor([-1, 2]).one_hot(2).tolist() == [[0, 0], [0, 0]]
    assert Tensor([3], dtype=dtypes.uint8).one_hot(300).sum().item() == 1


def test_every_bit_survives_joins_and_padding(device):
    values = np.float32([-0.0, nan, inf, 0.0])
    x = Tensor(values)
    assert x.cat(x).numpy().tobytes() == np.tile(values, 2).tobytes()
    assert x.pad((1, 0), value=-0.0).numpy().tobytes() == values[[0, 0, 1, 2, 3]].tobytes()
    assert Tensor([[1.0, nan], [2.0, 3.0]]).tril().tolist() == [[1, 0], [2, 3]]


def test_padding_keeps_a_dtype_that_holds_the_value():
    x = Tensor([1], dtype=dtypes.int8)
    assert x.pad((1, 1)).dtype is x.pad((1, 1), value=3).dtype is dtypes.int8
    assert x.pad((1, 1), value=0.5).dtype is dtypes.float32


def test_a_join_in_stages_has_gradients(device):
    check(lambda x: Tensor.cat(*x.split(1)[::-1]), lambda x: x.flip(0), (19, 2))


@pytest.mark.parametrize("count", [600, pytest.param(10_000, marks=pytest.mark.slow)])
def test_very_many_tensors_stack(count):
    values = normal(count, 2)
    assert_same(Tensor.stack([Tensor(row, device="CPU") for row in values]), values, 0, 0)


SYMBOLIC = {
    "pad": (lambda x: x.pad((1, 2), value=3), lambda x: F.pad(x, (1, 2), value=3)),
    "reflect": (lambda x: x.pad((1, 1), "reflect"), lambda x: F.pad(x, (1, 1), "reflect")),
    "pad_to": (lambda x: x.pad_to(None, 6), lambda x: F.pad(x, (0, 6 - x.shape[1]))),
    "cat": (lambda x: x.cat(x[:, :1], -x, dim=1), lambda x: torch.cat([x, x[:, :1], -x], 1)),
    "repeat": (lambda x: x.repeat(2, 2).repeat_interleave(2, 1), None),
    "roll": (lambda x: x.roll(3, 1).flip(1), None),
    "triangle": (lambda x: x.triu(x.shape[1] - 2), None),
    "diagonal": (lambda x: x.diagonal(1), None),
    "unfold": (lambda x: x.unfold(1, 2, 2), None),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_a_symbolic_axis_is_assembled(device, name):
    (ours, theirs), values = SYMBOLIC[name], normal(3, 6)
    for n in (2, 5):
        x = Tensor(values)[:, : Variable("n", 1, 6).bind(n)]
        assert_same(ours(x), (theirs or ours)(torch.tensor(values[:, :n])))


def test_pad_to_gives_its_shape_and_never_truncates_in_a_replay(device):
    x = Tensor([1, 2, 3, 4, 5])
    head = TinyJit(lambda n: x[:n].pad_to(3, value=9))
    for n in (1, 2, 3, 1):
        result = head(Variable("n", 1, 5).bind(n))
        assert (result.shape, result.tolist()) == ((3,), [1, 2, 3][:n] + [9] * (3 - n))
    with pytest.raises(ValueError, match="padded"):
        head(Variable("n", 1, 5).bind(4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.pad((1, 2, 3)), RuntimeError, r"\(1, 2, 3\).*\(2, 3\)"),
        (lambda x: x.pad(((1, 2),)), ValueError, "pairs"),
        (lambda x: x.pad((-2, -2)), RuntimeError, "cuts off"),
        (lambda x: x.pad((3, 0), "reflect"), RuntimeError, "too wide"),
        (lambda x: x.pad((0, 4), "circular"), RuntimeError, "too wide"),
        (lambda x: x.pad((1, 1), "wrap"), ValueError, "wrap"),
        (lambda x: x.pad_to(2, 2), ValueError, r"\(2, 3\).*\(2, 2\)"),
        (lambda x: x.cat(x.T), RuntimeError, r"\(2, 3\) and \(3, 2\)"),
        (lambda x: x.cat(x, dim=2), IndexError, "axis 2"),
        (lambda x: x.cat(x, 1), TypeError, "int"),
        (lambda x: Tensor.cat([]), ValueError, "at least one"),
        (lambda x: x.stack(x[0]), RuntimeError, r"\(2, 3\) and \(3,\)"),
        (lambda x: x.repeat(1, -1), RuntimeError, "negative"),
        (lambda x: x.roll((1, 1), 0), RuntimeError, "pair up"),
        (lambda x: x.meshgrid(x), RuntimeError, "vectors"),
        (lambda x: x[0].tril(), RuntimeError, r"\(3,\)"),
        (lambda x: x[0, 0].diagonal(0, 0, -1), IndexError, "twice"),
        (lambda x: x.one_hot(3), RuntimeError, "float32"),
    ],
)
def test_bad_assembly_raises_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones(2, 3))
