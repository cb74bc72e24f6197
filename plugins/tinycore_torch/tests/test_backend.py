"""What a compiled function does beyond its values: memory, fallbacks, sizes and errors."""

import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from eager import assert_as_eager, compiled
from torch.testing import assert_close

from tinycore import GlobalCounters, Tensor
from tinycore_torch import FallbackWarning


def test_inputs_and_results_are_not_copied(monkeypatch):
    read, written = [], []
    from_blob, export = Tensor.from_blob, Tensor.__dlpack__

    def note_input(address, *args, **kwargs):
        read.append(address)
        return from_blob(address, *args, **kwargs)

    def note_result(tensor, **kwargs):
        written.append(torch.from_dlpack(export(tensor, copy=False)).data_ptr())
        return export(tensor, **kwargs)

    monkeypatch.setattr(Tensor, "from_blob", note_input)
    monkeypatch.setattr(Tensor, "__dlpack__", note_result)
    x, function = torch.randn(6, 8)[1:, ::3].t(), compiled(lambda x: x * 2)
    GlobalCounters.reset()
    result = function(x)
    assert (read, written, GlobalCounters.kernel_count) == ([x.data_ptr()], [result.data_ptr()], 1)
    assert_close(result, x * 2, check_stride=True)


def test_inputs_of_any_strides_give_results_with_eager_strides():
    def function(*inputs):
        return [x + 1 for x in inputs]

    x = torch.randn(2, 3, 4, 5)
    inputs = x.to(memory_format=torch.channels_last), x[0, :, 1:3], x[1, 2, 3, 4], x[:0]
    inputs += x[0, 0, :1].expand(3, 5), x[0, 0].unfold(1, 3, 1), x.permute(3, 1, 0, 2)[::2]
    assert_close(compiled(function)(*inputs), function(*inputs), check_stride=True)


def test_weights_may_be_unaligned_as_in_a_mapped_checkpoint():
    weight = torch.frombuffer(bytearray(3 + 4 * 64 * 64), dtype=torch.float32, offset=3)
    weight = weight.view(64, 64).copy_(torch.randn(64, 64))
    assert_as_eager(lambda x, weight: x @ weight, torch.randn(8, 64), weight, rtol=1e-4, atol=1e-4)


def test_results_stay_as_they_are_and_inputs_are_let_go():
    function = compiled(lambda x: (x + 1, x + 1))
    results = [function(torch.full((3,), float(i))) for i in range(5)]
    for first, _ in results:
        first.zero_()
    assert [second[0].item() for _, second in results] == [1, 2, 3, 4, 5]
    x = torch.ones(3)
    memory, used = weakref.ref(x.untyped_storage()), GlobalCounters.mem_used
    function(x)
    del x
    assert memory() is None
    assert GlobalCounters.mem_used == used


def test_views_alias_and_writes_reach_the_inputs():
    def function(x):
        y = x.add_(1) * 2
        return x[1], y, y.t()

    x = torch.zeros(2, 3)
    row, y, turned = compiled(function)(x)
    row += 1
    y[0, 1] = 7
    assert x.tolist() == [[1, 1, 1], [2, 2, 2]]
    assert turned[1, 0] == 7


@torch.no_grad()
def test_weights_may_be_changed_in_any_way():
    layer, x = torch.nn.Linear(64, 256), torch.randn(32, 64)
    fast = compiled(layer)
    for step in range(6):
        if step == 4:
            layer.weight.data = torch.randn(256, 64)
        layer.weight.numpy()[step] += 1
        assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-4)


def test_a_missing_operator_runs_in_pytorch_with_one_warning():
    def function(x):
        return torch.lgamma(torch.lgamma(x.exp() + 3)[1:] * 2).sum(0) + x.cos()

    with pytest.warns(FallbackWarning) as caught:
        assert_as_eager(function, torch.randn(3, 4, requires_grad=True))
        assert_as_eager(function, torch.randn(2, 2))
    assert [str(x.message) for x in caught if x.category is FallbackWarning] == [
        "tinycore lacks aten.lgamma.default, so PyTorch runs it",
        "tinycore lacks aten.digamma.default, so PyTorch runs it",
    ]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.fft.fft(x + 1).abs() * 2, "abs.default for the dtype torch.complex64"),
        (lambda x: F.adaptive_avg_pool2d(x[None] + 1, 2), "windows of unequal sizes"),
        (lambda x: (x + 1)[x > 0] * 2, "mul.Tensor for sizes or numbers that depend on data"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + 1,)), "lacks cond"),
        (lambda x: torch.linalg.qr(x + 1).R.abs() * 2, "linalg_qr"),
    ],
)
def test_a_warning_says_what_is_missing(function, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        assert_as_eager(function, torch.randn(5, 5), rtol=1e-4, atol=1e-4)
    assert any(reason in str(x.message) for x in caught)


def test_random_numbers_are_those_of_eager_mode():
    def function(x):
        return F.dropout(x.t() * 2, 0.3) + torch.rand_like(x.sin()) + F.dropout(x) * torch.randn(8)

    assert_as_eager(function, torch.randn(8, 8, requires_grad=True))


def test_sizes_may_change_from_call_to_call():
    def function(x):
        return (x.reshape(x.shape[0] * 2, -1) / x.shape[0]).softmax(0)[1:]

    fast = compiled(function)
    for rows in (2, 3, 5, 3):
        x = torch.randn(rows, 4, requires_grad=True)
        ours, theirs = fast(x), function(x)
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(y[0, 0], x) for y in (ours, theirs)))


def test_a_graph_break_and_inference_mode_are_harmless():
    def function(x):
        y = x * 2
        return y.sin() if y.sum() > 0 else y.cos()

    with torch.inference_mode():
        for x in (torch.ones(3), -torch.ones(3)):
            assert_close(compiled(function, fullgraph=False)(x), function(x))


def test_bad_positions_and_divisors_raise_as_in_eager_mode():
    table = torch.randn(4, 2)
    function = compiled(lambda ids, divisor: (F.embedding(ids, table), ids // divisor))
    for _ in range(3):
        assert_close(function(torch.tensor([3]), torch.tensor(2))[0], table[3:])
        with pytest.raises(IndexError, match="out of range for a dimension of size 4"):
            function(torch.tensor([4]), torch.tensor(2))
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            function(torch.tensor([3]), torch.tensor(0))


def test_options_are_refused_by_name():
    with pytest.raises(Exception, match=r"no mode or options.*max-autotune"):
        compiled(lambda x: x + 1, mode="max-autotune")(torch.ones(2))
