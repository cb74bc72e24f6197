from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

from tinycore import GlobalCounters, Tensor, TinyJit, dtypes
from tinycore.nn.state import get_parameters, get_state_dict, load_state_dict, safe_load, safe_save

pytestmark = pytest.mark.usefixtures("device")


def pair():
    return SimpleNamespace(a=Tensor([1.0, 2.0]), b=Tensor([3.0, 4.0]))


def contents(model):
    return {name: tensor.tolist() for name, tensor in get_state_dict(model).items()}


def test_names_follow_attributes_lists_dicts_named_tuples_and_slots():
    class Slotted:
        __slots__ = ("unset", "weight")

    slotted = Slotted()
    slotted.weight = Tensor(4)
    model = SimpleNamespace(
        layers=[Tensor(1), {"key": Tensor(2)}],
        point=namedtuple("Point", "x y")(Tensor(3), None),
        slotted=slotted,
        module=np,
        text="abc",
    )
    assert contents(model) == {"layers.0": 1, "layers.1.key": 2, "point.x": 3, "slotted.weight": 4}
    assert list(get_state_dict(slotted, prefix="net.")) == ["net.weight"]


def test_a_reference_to_the_parent_is_not_followed():
    model = pair()
    model.child = SimpleNamespace(parent=model, c=Tensor(5))
    assert list(get_state_dict(model)) == ["a", "b", "child.c"]


def test_two_tensors_cannot_share_a_name():
    with pytest.raises(ValueError, match=r"'a\.b'"):
        get_state_dict({"a.b": Tensor(1), "a": {"b": Tensor(2)}})


def test_a_tied_tensor_has_both_names_is_one_parameter_and_loads_by_either():
    model = pair()
    model.b = model.a
    assert list(get_state_dict(model)) == ["a", "b"]
    assert len(get_parameters(model)) == 1
    load_state_dict(model, {"b": Tensor([7.0, 8.0])})
    assert model.a.tolist() == [7, 8]


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (lambda: {}, KeyError, "lacks 'b'"),
        (lambda: {"module.b": Tensor([0.0, 0.0])}, KeyError, "no place for 'module.b'"),
        (lambda: {"b": Tensor([0.0])}, ValueError, r"'b'.*\(2,\).*\(1,\)"),
        (lambda: {"b": np.zeros(2)}, TypeError, "'b'.*ndarray"),
    ],
)
def test_a_load_that_fails_changes_nothing(second, error, message):
    model, state = pair(), {"a": Tensor([9.0, 9.0]), **second()}
    with pytest.raises(error, match=message):
        load_state_dict(model, state, consume=True)
    assert contents(model) == {"a": [1, 2], "b": [3, 4]}
    assert "a" in state


def test_a_partial_load_names_what_it_left_and_consumes_what_it_used(capsys):
    model, state = pair(), {"a": Tensor([9.0, 9.0]), "other": Tensor(0)}
    (loaded,) = load_state_dict(model, state, strict=False, consume=True)
    assert loaded is model.a
    assert contents(model) == {"a": [9, 9], "b": [3, 4]}
    assert list(state) == ["other"]
    assert "'b'" in capsys.readouterr().err


def test_a_model_can_be_loaded_from_its_own_tensors_swapped():
    model = pair()
    load_state_dict(model, {"a": model.b, "b": model.a})
    assert contents(model) == {"a": [3, 4], "b": [1, 2]}


def test_the_model_and_the_state_dict_stay_separate():
    model, state = pair(), get_state_dict(pair())
    load_state_dict(model, state)
    model.a.assign(model.a * 0).realize()
    state["b"].assign(state["b"] * 0).realize()
    assert (state["a"].tolist(), model.b.tolist()) == ([1, 2], [3, 4])


def test_a_tensor_keeps_its_device_and_mark_and_takes_the_loaded_dtype():
    model = SimpleNamespace(a=Tensor([1.0], device="PYTHON", requires_grad=True))
    load_state_dict(model, {"a": Tensor(2.0, dtype=dtypes.half)})
    assert (model.a.device, model.a.requires_grad, model.a.dtype) == ("PYTHON", True, dtypes.half)
    assert model.a.tolist() == [2]


def test_mapped_weights_are_loaded_with_no_copy(tmp_path):
    safe_save({"w": Tensor(np.ones((64, 64), np.float32))}, tmp_path / "file")
    model = SimpleNamespace(w=Tensor(np.zeros((64, 64), np.float32)))
    memory, kernels = GlobalCounters.mem_used, GlobalCounters.kernel_count
    load_state_dict(model, safe_load(tmp_path / "file"))
    assert GlobalCounters.mem_used <= memory - 64 * 64 * 4
    assert GlobalCounters.kernel_count == kernels
    assert model.w.sum().item() == 64 * 64


def test_a_captured_function_follows_a_load_and_adds_no_state(tmp_path):
    model = pair()
    model.forward = TinyJit(lambda x: (x * model.a + model.b).realize())
    for _ in range(3):
        assert model.forward(Tensor([1.0, 1.0])).tolist() == [4, 6]
    safe_save({"a": Tensor([10.0, 20.0]), "b": Tensor([1.0, 1.0])}, tmp_path / "file")
    load_state_dict(model, safe_load(tmp_path / "file"))
    assert model.forward(Tensor([1.0, 1.0])).tolist() == [11, 21]
    assert list(get_state_dict(model)) == ["a", "b"]
