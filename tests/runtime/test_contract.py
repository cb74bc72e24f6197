"""The contract fits a GPU: a device with memory of its own, a queue that runs late, workgroups."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinycore import Context, GlobalCounters, Tensor, TinyJit, Variable
from tinycore.backend import Device, LoopNest, Ops, RangeKind, Target, extent, kind_of
from tinycore.runtime import selection
from tinycore.runtime.devices.interpreter import interpret
from tinycore.runtime.devices.python import PythonDevice, ReferenceCompiler

NAME = "PYTHON:77"
X = np.arange(12 * 50, dtype=np.float32).reshape(12, 50) % 13


class GridCompiler(ReferenceCompiler):
    """No transcendentals, no half types, 32-bit indexes, and workgroups of up to 8."""

    def __init__(self):
        super().__init__()
        self.target = Target("queued", index_bits=32, max_workgroup=8, max_grid=(1024,) * 3)
        self.fingerprint = "queued"

    def schedule(self, nest: LoopNest):
        loops = nest.graph.src[1:] if nest.graph.op is Ops.END else ()
        loops = [loop for loop in loops if kind_of(loop) is RangeKind.LOOP]
        for loop in loops[:-1][:3]:
            nest.distribute(loop, min(extent([loop]), 1024))
        if loops:
            nest.distribute(loops[-1], 8, RangeKind.LOCAL)


class QueuedDevice(Device):
    """Handles are numbers. Nothing happens until the host waits."""

    def __init__(self):
        self.compiler = GridCompiler()
        self.memory, self.queue, self.programs, self.allocated = {}, [], [], 0

    def bytes_at(self, region):
        return self.memory[region.handle][region.offset :]

    def allocate(self, nbytes):
        self.allocated += 1
        self.memory[self.allocated] = np.full(nbytes, 0xEE, np.uint8)
        return self.allocated

    def free(self, handle, nbytes):
        self.queue.append(lambda: self.memory.pop(handle))

    def copy_in(self, destination, source):
        staged = np.array(source, np.uint8)
        self.queue.append(lambda: np.copyto(self.bytes_at(destination)[: len(staged)], staged))

    def copy_out(self, destination, source):
        self.synchronize()
        destination[:] = self.bytes_at(source)[: destination.nbytes].data

    def load(self, program):
        self.programs.append(program)
        return PythonDevice(self.compiler).load(program)

    def launch(self, loaded, buffers, scalars):
        self.queue.append(lambda: interpret(loaded, list(map(self.bytes_at, buffers)), scalars))

    def synchronize(self):
        while self.queue:
            self.queue.pop(0)()


@pytest.fixture(scope="module")
def gpu():
    selection._opened[NAME] = QueuedDevice()
    with Context(DEV=NAME):
        yield selection._opened[NAME]


def test_realize_only_queues_work(gpu):
    result = (Tensor(X).half() / 8).exp().float().softmax().realize()
    assert gpu.queue
    e = np.exp(np.exp(X / 8).astype(np.float16).astype(np.float32))
    assert_allclose(result.numpy(), e / e.sum(1, keepdims=True), 1e-5)
    assert any(program.grid == (12,) and program.workgroup == (8,) for program in gpu.programs)


def test_a_jit_with_writes_and_symbolic_sizes_replays_without_native_support(gpu):
    total = Tensor.zeros(12)
    step = TinyJit(lambda x, n: total.assign(total + x[:, :n].sum(1)) * 2)
    sizes = [3, 50, 1, 17, 9]
    results = [step(Tensor(X), Variable("n", 1, 50).bind(n)) for n in sizes]
    expected = np.cumsum([X[:, :n].sum(1) for n in sizes], axis=0) * 2
    assert_array_equal([result.numpy() for result in results], expected)


def test_memory_that_cannot_be_mapped_is_copied(gpu):
    assert_array_equal((Tensor(X, device="PYTHON").to(NAME) + 1).to("PYTHON").numpy(), X + 1)


def test_null_compiles_and_runs_nothing():
    GlobalCounters.reset()
    assert (Tensor([1.0, 2.0], device="NULL") + 1).tolist() == [0, 0]
    assert GlobalCounters.kernel_count == 1


@pytest.mark.usefixtures("device")
def test_counters_and_debug_output_describe_each_kernel(capsys):
    a, b = Tensor(X).realize(), Tensor(X.T).realize()
    GlobalCounters.reset()
    with Context(DEBUG=4):
        (a @ b).realize()
    assert GlobalCounters.global_ops == 2 * 12 * 12 * 50
    assert GlobalCounters.global_mem == 4 * (2 * 12 * 50 + 12 * 12)
    assert GlobalCounters.time_sum_s > 0
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("reduce_12_12_50", " us ", "GFLOPS", "GB/s"))
    assert ("define " if a.device == "CPU" else "HORIZONTAL") in shown


def test_debug_shows_a_kernel_before_it_runs_and_none_after_one_that_fails(
    device, monkeypatch, capsys
):
    def crash(*arguments):
        raise RuntimeError("crashed")

    x = Tensor(X).realize()
    for method in ("launch", "timed_launch", "timed_replay"):
        if hasattr(opened := selection.open_device(x.device), method):
            monkeypatch.setattr(opened, method, crash)
    with Context(DEBUG=3), pytest.raises(RuntimeError, match="crashed"):
        x.sin().contiguous().sqrt().realize()
    shown = capsys.readouterr().err
    assert "SIN" in shown
    assert "SQRT" not in shown


def test_a_tensor_keeps_its_device_under_a_default_that_is_a_variant_of_it():
    x = Tensor([1, 2], device="PYTHON")
    with Context(DEV="NULL+PYTHON"):
        assert x.assign(np.array([3, 4], np.int32)).to(x.device).tolist() == [3, 4]
        assert Tensor([1], device="PYTHON").device == "NULL+PYTHON"
