import numpy as np
import pytest

from tinycore import (
    GlobalCounters,
    JitError,
    Tensor,
    TinyJit,
    Variable,
    call_host,
    dtypes,
    save_jit,
    stream_to_host,
)


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("devices", [["CPU"], ["PYTHON"], ["CPU", "CPU:1"]])
def test_a_host_function_runs_between_the_kernels_of_each_replay(devices):
    traced, state, total = [], Tensor.zeros(3).shard(devices).realize(), np.zeros(3)

    @TinyJit
    def function(x):
        traced.append(None)
        state.assign(state + x[0])
        ordered, count = call_host(lambda a, b: [np.sort(a, None), np.int8(b.size)], x.T * 2, x)
        (seen,) = call_host(lambda a: [a[::-1]], state)
        state.assign(state * 2)
        return ordered + count, seen

    results = [function(Tensor(numbers(2, 3, seed=i)).shard(devices, 1)) for i in range(5)]
    for i, (ordered, seen) in enumerate(results):
        array = numbers(2, 3, seed=i)
        np.testing.assert_allclose(ordered.numpy(), np.sort(array * 2, None) + 6, rtol=1e-6)
        np.testing.assert_allclose(seen.numpy(), (total + array[0])[::-1], rtol=1e-5)
        total = (total + array[0]) * 2
    assert len(traced) == 2


def test_a_host_function_gets_copies_and_needs_neither_tensors_nor_results():
    x, seen, counter = Tensor([1.5, 2.0], dtype=dtypes.bfloat16).realize(), [], iter(range(9))

    @TinyJit
    def function():
        call_host(lambda a: seen.append(a.tolist()) or a.fill(0), x)
        return call_host(lambda: [np.int32(next(counter)), np.zeros((0, 2))])[0] + 1

    assert [function().item() for _ in range(4)] == [1, 2, 3, 4]
    assert seen == [[1.5, 2.0]] * 4


def test_groups_reach_the_host_while_kernels_are_left_and_nothing_is_computed_twice():
    weights, calls = [Tensor(numbers(8, 8, seed=i), requires_grad=True) for i in range(3)], []

    def gradients(x):
        for weight in weights:
            x = (x @ weight).tanh()
        return x.sum().gradient(*reversed(weights))

    @TinyJit
    def function(x):
        groups = [[gradient] for gradient in gradients(x)]
        stream_to_host(lambda i, a: calls.append((i, GlobalCounters.kernel_count, a)), groups)

    for seed in range(4):
        x = Tensor(numbers(4, 8, seed=seed))
        GlobalCounters.reset()
        Tensor.realize(*(expected := gradients(x)))
        kernels = GlobalCounters.kernel_count
        GlobalCounters.reset()
        function(x)
        order, counts, arrays = zip(*calls)
        assert order == (0, 1, 2) and 0 < counts[0] < counts[1] < counts[2] == kernels
        np.testing.assert_allclose(arrays, [x.numpy() for x in expected], rtol=1e-5, atol=1e-6)
        calls.clear()


def test_groups_may_be_ready_empty_repeated_or_from_another_device():
    x, seen = Tensor([1.0, 2.0]).realize(), []
    y = Tensor([3.0], "PYTHON").to(x.device) + x
    stream_to_host(lambda i, *a: seen.append([x.tolist() for x in a]), [[x], [], [y, y[1]], [y]])
    assert seen == [[[1, 2]], [], [[4, 5], 5], [[4, 5]]]


def test_writes_are_finished_if_the_function_raises():
    x, y = Tensor([1.0]).realize(), Tensor([2.0]).realize()
    with pytest.raises(ZeroDivisionError):
        stream_to_host(lambda i, a: 1 / 0, [[x.assign(x + 1)], [y.assign(y * x)]])
    assert (x.item(), y.item()) == (2, 4)


def test_a_replay_refuses_a_result_of_another_shape():
    sizes = iter([2, 2, 3])
    function = TinyJit(lambda: call_host(lambda: [np.zeros(next(sizes))]))
    function(), function()
    with pytest.raises(JitError, match=r"\(3,\).* in a replay, but .*\(2,\)"):
        function()


def test_bad_requests_name_their_cause():
    x = Tensor.ones(4)
    with pytest.raises(TypeError, match="list or tuple of arrays"):
        call_host(np.sort, x)
    with pytest.raises(TypeError, match="given Tensors, not a list"):
        call_host(print, [x])
    with pytest.raises(ValueError, match="fixed shapes"):
        call_host(print, x[: Variable("n", 1, 4).bind(2)])


def test_a_capture_that_calls_the_host_cannot_be_saved(tmp_path):
    with pytest.raises(JitError, match="calls Python code on the host"):
        save_jit(lambda x: call_host(lambda a: [a], x + 1), tmp_path / "f.tcjit", Tensor([1.0]))
    assert not list(tmp_path.iterdir())
