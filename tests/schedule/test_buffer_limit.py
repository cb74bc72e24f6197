"""No kernel takes more buffers than its target allows, and the results stay the same."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinycore import Context, Tensor
from tinycore.backend import DeviceError, Ops, split_fold, toposort
from tinycore.runtime import selection
from tinycore.runtime.devices.python import PythonDevice, ReferenceCompiler

LIMIT = 5


class SplittingCompiler(ReferenceCompiler):
    def __init__(self):
        super().__init__()
        self.target = dataclasses.replace(self.target, max_buffers=LIMIT)
        self.fingerprint = "few buffers"

    def split(self, kernel, constants):
        folds = [node for node in toposort(kernel.graph) if node.op is Ops.FOLD]
        return split_fold(kernel, folds[0].src[1], 2) if len(folds) == 1 else None


class CountingDevice(PythonDevice):
    def launch(self, loaded, buffers, scalars):
        self.counts.append(len(buffers))
        super().launch(loaded, buffers, scalars)


DEVICE = CountingDevice(SplittingCompiler())


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    DEVICE.counts = []
    monkeypatch.setitem(selection._opened, "PYTHON:5", DEVICE)
    with Context(DEV="PYTHON:5"):
        yield DEVICE.counts
    assert max(DEVICE.counts, default=0) <= LIMIT


def data(count, *shape):
    arrays = list(np.random.default_rng(0).uniform(0.5, 1, (count, *shape)).astype(np.float32))
    return arrays, [Tensor(array).realize() for array in arrays]


def test_a_long_sum_is_cut_into_as_few_kernels_as_fit(counts):
    arrays, tensors = data(11, 6)
    assert_allclose(sum(tensors).numpy(), sum(arrays), rtol=1e-6)
    assert counts == [4] * 5


def test_what_fits_is_one_kernel(counts):
    _, (a, b, c) = data(3, 6)
    (a * b + c * a - b).realize()
    assert counts == [4]


def test_joining_many_tensors():
    arrays, tensors = data(13, 2, 3)
    assert_allclose(Tensor.cat(*tensors, dim=1).numpy(), np.concatenate(arrays, 1))
    assert_allclose(Tensor.stack(*tensors).numpy(), np.stack(arrays))


def test_a_reduction_leaves_room_for_its_workspace(counts):
    arrays, tensors = data(5, 4, 8)
    assert_allclose(sum(tensors).sum(1).numpy(), sum(arrays).sum(1), rtol=1e-6)
    assert counts == [4, 5, 5]


def test_rows_are_fused_only_while_they_fit():
    def formula(a, b, c, d, e):
        first = a * b / (a * c).sum(1)[:, None]
        return d * first / (first * e).sum(1)[:, None]

    arrays, tensors = data(5, 20, 8)
    assert_allclose(formula(*tensors).numpy(), formula(*arrays), rtol=1e-5)


def test_updates_are_merged_only_while_they_fit():
    arrays, tensors = data(7, 16)
    for i in range(1, 7):
        tensors[i].assign(tensors[i] + tensors[i - 1])
    Tensor.realize(*tensors)
    assert_allclose([t.numpy() for t in tensors], np.cumsum(arrays, 0), rtol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_with_shared_parts_views_and_writes(seed):
    rng = np.random.default_rng(seed)
    arrays, tensors = data(9, 4, 4)
    steps = [
        lambda a, b: a + b,
        lambda a, b: a.T - b,
        lambda a, b: a[::-1] + b[:1],
        lambda a, b: a @ b / 8,
    ]
    for _ in range(20):
        step, (i, j) = steps[rng.integers(4)], rng.integers(len(arrays), size=2)
        arrays.append(step(arrays[i], arrays[j]))
        tensors.append(step(tensors[i], tensors[j]))
    tensors[0][:, 1:] = sum(tensors[-8:])[:, :3]
    assert_allclose(tensors[0].numpy()[:, 1:], sum(arrays[-8:])[:, :3], rtol=1e-4, atol=1e-5)


def test_a_kernel_that_cannot_be_cut_is_refused_by_name():
    x = Tensor(np.zeros((2,) * 4, np.float32))
    with pytest.raises(DeviceError, match="PYTHON:5 gives a kernel at most 5 buffers, not 6"):
        x[tuple(Tensor([0, 1]).realize() for _ in range(4))].realize()
