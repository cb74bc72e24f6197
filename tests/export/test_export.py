"""An exported function does what the function did, in a new process and for other targets too."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinycore import Context, JitError, Tensor, TinyJit, Variable, dtypes, load_jit, nn, save_jit
from tinycore.backend import host_cpu

RNG = np.random.default_rng(0)
X, OTHER = RNG.normal(size=(2, 24, 40)).astype(np.float32)
FIRST, SECOND = (RNG.normal(size=shape).astype(np.float32) for shape in ((48, 40), (48, 5)))
HOST = "sse4" if host_cpu()[0] == "x86_64" else "neon"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.tcjit"


@pytest.fixture
def exported(file):
    def export(function, *args, **kwargs):
        save_jit(function, file, *args, **kwargs)
        return load_jit(file)

    return export


def network():
    first, second = Tensor(FIRST), Tensor(SECOND)
    return lambda x: (x @ first.T).relu() @ second


def in_numpy(x):
    return np.maximum(x @ FIRST.T, 0) @ SECOND


def test_a_network_gives_the_same_results_for_new_inputs(device, exported):
    loaded = exported(network(), Tensor(X))
    held = loaded(Tensor(X))
    assert_allclose(loaded(OTHER).numpy(), in_numpy(OTHER), atol=1e-3)
    assert_allclose(held.numpy(), in_numpy(X), atol=1e-3)
    assert (loaded.device, loaded.inputs) == (device, {"0": ((24, 40), dtypes.float32)})


def test_a_new_process_needs_no_code_and_no_cache_and_compiles_no_kernel(file, tmp_path):
    with Context(DEV="CPU"):
        save_jit(network(), file, Tensor(X))
    np.save(tmp_path / "x.npy", OTHER)
    script = (
        "import numpy as np, tinycore, tinycore.runtime.programs as programs;"
        "programs.lower = None;"
        "np.save('y.npy', tinycore.load_jit('model.tcjit')(np.load('x.npy')).numpy())"
    )
    environment = {**os.environ, "TINYCORE_CACHE": str(tmp_path / "empty"), "DEV": "PYTHON"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert_allclose(np.load(tmp_path / "y.npy"), in_numpy(OTHER), atol=1e-3)


def test_a_jit_that_is_captured_is_not_called_again(exported):
    calls = []
    jit = TinyJit(lambda x: (calls.append(0), x * 2)[1])
    jit(Tensor(X)), jit(Tensor(X))
    assert_array_equal(exported(jit, Tensor(X))(OTHER).numpy(), OTHER * 2)
    assert len(calls) == 2


def test_a_jitted_method_is_saved_without_its_object(exported):
    class Model:
        weight = Tensor(X)

        @TinyJit
        def forward(self, x):
            return x + self.weight

    with Context(JIT=0):
        assert_array_equal(exported(Model().forward, Tensor(X))(OTHER).numpy(), OTHER + X)


def test_nested_arguments_and_results_keep_their_structure(device, exported):
    @dataclasses.dataclass
    class Output:
        total: Tensor
        scale: float

    def function(pair, *, path, scale):
        total = (pair[0] + pair[1]) * scale
        return {"a": [total, total, None], "b": Output(path["x"].sum(), scale), "c": (pair[0], "é")}

    x, ids = Tensor(X), Tensor([1, 2])
    loaded = exported(function, (x, x), path={"x": ids}, scale=0.5)
    assert list(loaded.inputs) == ["0.0", "0.1", "path.x"]
    result = loaded([X, OTHER], scale=0.5, path={"x": Tensor([3, 4])})
    assert_array_equal(result["a"][0].numpy(), (X + OTHER) * 0.5)
    assert result["a"][1] is result["a"][0] and result["a"][2] is None
    assert (result["b"]["total"].item(), result["b"]["scale"]) == (7, 0.5)
    assert_array_equal(result["c"][0].numpy(), X)
    assert result["c"][1] == "é"


def test_views_lazy_tensors_and_other_devices_tensors_are_taken(exported):
    loaded = exported(lambda x: x + 1, Tensor(X)[3:5])
    for x in (Tensor(X)[7:9], Tensor(X[7:9] / 2) * 2, Tensor(X[7:9], device="PYTHON:3")):
        assert_array_equal(loaded(x).numpy(), X[7:9] + 1)


@pytest.mark.parametrize("dtype", [dtypes.bool, dtypes.bfloat16, dtypes.int64])
def test_weights_of_other_types_and_empty_tensors_are_kept(device, exported, dtype):
    weight, empty = Tensor([0, 1, 1]).cast(dtype).realize(), Tensor.empty(0, 3)
    loaded = exported(lambda x, y: (x * weight, y + empty), Tensor([1, 1, 1]), Tensor.ones(0, 3))
    product, nothing = loaded(Tensor([4, 5, 6]), Tensor.ones(0, 3))
    assert (product.tolist(), nothing.shape) == ([0, 5, 6], (0, 3))


def test_a_function_with_no_kernels_is_saved(device, exported):
    assert exported(lambda: 3)() == 3


def test_variables_size_the_work_and_the_results(device, exported):
    def function(x, n):
        return x[:, :n] * 2, x[:, n : 2 * n].sum(1), 2 * n + 1

    loaded = exported(function, Tensor(X), Variable("n", 1, 30).bind(4))
    for n, given in ((1, 1), (20, np.int64(20)), (7, Variable("other", 0, 9).bind(7))):
        doubled, total, size = loaded(OTHER, given)
        assert_array_equal(doubled.numpy(), OTHER[:, :n] * 2)
        assert_allclose(total.numpy(), OTHER[:, n : 2 * n].sum(1), atol=1e-5)
        assert size == 2 * n + 1
    with pytest.raises(IndexError, match="with n=21, a slice is outside"):
        loaded(OTHER, 21)
    with pytest.raises(ValueError, match="from 1 to 30; it cannot be 31"):
        loaded(OTHER, 31)
    with pytest.raises(TypeError, match="must be an int"):
        loaded(OTHER, 2.0)


def test_state_goes_on_from_the_export_in_each_load_and_leaves_the_file_alone(device, file):
    total = Tensor([0, 0]).realize()
    save_jit(lambda x: total.assign(total + x), file, Tensor([1, 10]))
    assert total.tolist() == [2, 20]
    before = file.read_bytes()
    for loaded in (load_jit(file), load_jit(file)):
        results = [loaded(Tensor([5, 5])) for _ in range(2)]
        assert [x.tolist() for x in results] == [[7, 25], [12, 30]]
    assert file.read_bytes() == before and total.tolist() == [2, 20]


def test_a_write_to_an_argument_reaches_the_caller_and_no_earlier_expression(device, exported):
    def function(x, y):
        x += y

    loaded = exported(function, Tensor([1, 2]), Tensor([1, 1]))
    base = Tensor([1, 2, 3]).realize()
    earlier = base * 10
    loaded(base[1:], base[:2])
    assert (base.tolist(), earlier.tolist()) == ([1, 3, 5], [10, 20, 30])
    with pytest.raises(TypeError, match="must be a Tensor"):
        loaded(np.zeros(2, np.int32), base[:2])


def test_a_training_step_goes_on_training_with_new_random_numbers(exported):
    weight = Tensor(np.zeros((40, 1), np.float32))
    optimizer = nn.optim.Adam([weight], lr=0.05)

    @TinyJit
    @Tensor.train()
    def step(x):
        optimizer.zero_grad()
        loss = (x.dropout(0.2) @ weight - 1).square().mean().backward()
        optimizer.step()
        return loss

    loaded = exported(step, Tensor(X))
    assert [loaded(X).item() for _ in range(4)] == [step(Tensor(X)).item() for _ in range(4)]


def test_weights_that_are_loaded_and_computed_with_no_device_reach_the_file(file, tmp_path):
    nn.state.safe_save({"weight": Tensor(FIRST)}, tmp_path / "first.safetensors")
    with Context(DEV=f"NULL+CPU::{HOST}"):
        layer = nn.Linear(40, 48, bias=False)
        nn.state.load_state_dict(layer, nn.state.safe_load(tmp_path / "first.safetensors"))
        second = (Tensor(SECOND.T.copy()) * 2).T.contiguous().realize()
        second[0] = 0
        save_jit(lambda x: layer(x).relu() @ second.clone().realize() / 2, file, Tensor(X))
        assert not second.numpy().any()
    expected = np.maximum(OTHER @ FIRST.T, 0)[:, 1:] @ SECOND[1:]
    assert_allclose(load_jit(file, "CPU")(OTHER).numpy(), expected, atol=1e-3)


def test_random_weights_made_with_no_device_are_those_of_a_real_one(file):
    def weights():
        Tensor.manual_seed(3)
        return [Tensor.rand(40).realize() for _ in range(100)][-1]

    with Context(DEV=f"NULL+CPU::{HOST}"):
        weight = weights()
        save_jit(lambda x: x * weight, file, Tensor(X))
    assert_array_equal(load_jit(file)(X).numpy(), X * weights().numpy())


def test_a_long_loop_with_no_device_is_forgotten_and_its_export_leaves_the_old_file(file):
    file.write_text("old")
    with Context(DEV="NULL+PYTHON"):
        weight = Tensor(X)
        for _ in range(100):
            weight.assign(weight + Tensor(X)).realize()
        with pytest.raises(ValueError, match="too long a chain"):
            save_jit(lambda x: x * weight, file, Tensor(X))
    assert file.read_text() == "old" and os.listdir(file.parent) == [file.name]


def accumulates(x, weight=Tensor([1.0], requires_grad=True)):  # noqa: B008
    (x * weight).sum().backward()


@pytest.mark.parametrize(
    ("function", "argument", "reason"),
    [
        (lambda x: x.to("PYTHON:3") + 1, lambda: Tensor([1.0]), "several devices"),
        (lambda x: x + 1, lambda: Tensor([1.0, 2.0]).shard(("CPU", "CPU:1"), 0), "on one device"),
        (lambda x: x + 1, lambda: Tensor([1.0], device="NULL"), "NULL is no processor"),
        (lambda x: {1: x}, lambda: Tensor([1.0]), "string keys"),
        (lambda x: x, object, "takes or returns a object"),
        (lambda x: Tensor(x), lambda: np.ones(2), "takes or returns a ndarray"),
        (lambda n: n, lambda: Variable("n", 1, 2).bind(1) + 1, "not a bound Variable"),
        (lambda x: x + 1, lambda: Tensor(X)[: Variable("n", 1, 2).bind(1)], "whole tensors"),
        (accumulates, lambda: Tensor([1.0]), "gradients of an earlier call"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_and_nothing_is_written(
    file, function, argument, reason
):
    with pytest.raises(JitError, match=reason):
        save_jit(function, file, argument())
    assert not file.exists()


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((), {"k": 2}, TypeError, "must have 1 items by position, not 0"),
        ((X,), {"j": 2}, TypeError, r"must have the names \['k'\], not \['j'\]"),
        (
            (X[1:],),
            {"k": 2},
            ValueError,
            r"0 must be float32 of shape \(24, 40\), not .* \(23, 40\)",
        ),
        ((X.astype(np.int32),), {"k": 2}, ValueError, "not int32"),
        (([1.0],), {"k": 2}, TypeError, "must be a Tensor, not a list"),
        ((X,), {"k": 3}, ValueError, "k was 2 in the export, so it cannot be 3"),
    ],
)
def test_a_wrong_argument_is_named(exported, args, kwargs, error, message):
    loaded = exported(lambda x, k: x * k, Tensor(X), k=2)
    with pytest.raises(error, match=message):
        loaded(*args, **kwargs)


def test_a_loaded_file_in_a_jit_is_refused_since_a_replay_would_skip_it(exported):
    with pytest.raises(JitError, match="cannot be called in a TinyJit"):
        TinyJit(exported(lambda x: x + 1, Tensor(X)))(Tensor(X))
