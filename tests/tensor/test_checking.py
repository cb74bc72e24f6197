import math

import numpy as np
import pytest
import torch

from tinycore import Context, Tensor, TinyJit

INF = math.inf


@pytest.fixture(autouse=True)
def checking():
    with Context(CHECK=1):
        yield


def place_of(function):
    return f"{__file__}:{function.__code__.co_firstlineno}"


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("log", lambda x: (x + 1).log().exp()),
        ("div", lambda x: x[1:] / x[1:]),
        ("sum", lambda x: (x * 1e38 * 10).sum()),
        ("softmax", lambda x: (x - INF).softmax()),
        ("mean", lambda x: x[:0].mean()),
    ],
)
def test_the_op_that_makes_a_nan_raises_and_names_the_line(device, name, fault):
    with pytest.raises(FloatingPointError) as caught:
        fault(Tensor([-2.0, 0.0, 3.0]))
    assert name in str(caught.value).split()[0] and place_of(fault) in str(caught.value)


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        (3, lambda x: x[Tensor([0, 3])]),
        (-4, lambda x: x[Tensor([-4, -3])]),
        (-1, lambda x: x.gather(0, Tensor([-1]))),
        (7, lambda x: x.scatter(0, Tensor([7]), 1.0)),
        (3, lambda x: x.__setitem__(Tensor([0, 3]), 9)),
        (2, lambda x: x[1:].__setitem__(Tensor([0, 2]), 9)),
        (5, lambda x: x[None].cross_entropy(Tensor([5]))),
    ],
)
def test_a_position_out_of_range_raises_and_nothing_is_written(device, bad, fault):
    x = Tensor([1.0, 2.0, 3.0])
    with pytest.raises(IndexError, match=f"index {bad} is out of range") as caught:
        fault(x)
    assert place_of(fault) in str(caught.value)
    assert x.tolist() == [1, 2, 3]


def test_a_nan_that_was_given_is_passed_on(device):
    assert math.isnan((Tensor([math.nan, 1.0]) * 2).sum().item())
    assert math.isnan((Tensor([1.0]) + math.nan).item())


def test_a_nan_in_a_gradient_raises_at_the_call_that_asks_for_it(device):
    x = Tensor([0.0, 1.0], requires_grad=True)
    loss = (x.sqrt() * x).sum()
    with pytest.raises(FloatingPointError, match=r"^gradient at .*test_checking"):
        loss.gradient(x)
    with pytest.raises(FloatingPointError, match=r"^backward at .*test_checking"):
        loss.backward()


def test_jitted_functions_are_checked_on_every_call():
    root = TinyJit(lambda x: x.sqrt())
    assert [root(Tensor([4.0])).item() for _ in range(3)] == [2, 2, 2]
    with pytest.raises(FloatingPointError):
        root(Tensor([-4.0]))


def test_gradients_and_writes_are_as_without_checking(device):
    x = Tensor([1.0, 2.0, 3.0])
    y = x * x
    y[Tensor([1])] = 0
    assert (y * 2).sum().gradient(x)[0].tolist() == [4, 0, 12]
    before = x + 0
    x[1:] += 1
    assert (before.tolist(), x.tolist()) == ([1, 2, 3], [1, 3, 4])


FUNCTIONS = """abs atan asinh celu cosh elu erf exp hardsigmoid logsigmoid relu6 selu sigmoid sign
sinh softplus tanh logcumsumexp logsumexp argmax sort cummax nonzero isfinite"""


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_an_op_does_not_raise_for_what_it_discards(name):
    values = [-INF, -INF, -1e30, -1.0, 0.0, 1e30, INF]
    result = getattr(Tensor(values, "PYTHON"), name)()
    assert not np.isnan((result[0] if isinstance(result, tuple) else result).numpy()).any()


def test_ignored_classes_masks_and_short_results_are_no_faults(device):
    scores = Tensor([[0.0, -INF], [1.0, 2.0]])
    expected = torch.nn.functional.cross_entropy(torch.tensor([1.0, 2.0]), torch.tensor(0)).item()
    assert scores.sparse_categorical_crossentropy(Tensor([-1, 0])).item() == pytest.approx(expected)
    assert scores.masked_select(scores > 0, size=1).tolist() == [1]
    assert scores.masked_select(scores > 1, size=3).tolist() == [2, 0, 0]
    assert Tensor([0.0, 1.0]).binary_crossentropy(Tensor([0.0, 0.0])).item() == 50
    assert Tensor([0.0, 1.0, 0.0]).multinomial(4, replacement=True).tolist() == [1] * 4
    assert Tensor.zeros(2, 2).svd()[1].tolist() == [0, 0]
    assert Tensor.ones(0)[Tensor([], dtype="int32")].tolist() == []
