from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, check, normal

from tinycore import GlobalCounters, Tensor, Variable, dtypes


def in_rank(name, rank):
    return getattr(F, f"{name}{rank}d")


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 2, 5, 4), (3, 2, 3, 2), {}),
        (
            (1, 4, 6, 5),
            (4, 2, 2, 3),
            {"groups": 2, "stride": (2, 1), "dilation": (1, 2), "padding": (1, 2)},
        ),
        ((1, 3, 4, 4), (3, 1, 3, 3), {"groups": 3, "padding": 1}),
        ((2, 3, 4, 4), (2, 3, 1, 1), {"stride": 3}),
        ((2, 7), (3, 2, 3), {"stride": 2}),
        ((1, 2, 3, 3, 3), (2, 2, 2, 1, 2), {"padding": (0, 1, 0)}),
        ((0, 2, 4), (3, 2, 2), {}),
    ],
    ids=str,
)
def test_convolution_matches_pytorch(device, x, weight, options):
    theirs = in_rank("conv", len(weight) - 2)
    check(
        lambda *a: a[0].conv2d(*a[1:], **options),
        lambda *a: theirs(*a, **options),
        x,
        weight,
        weight[:1],
    )


def test_padding_may_differ_on_each_side(device):
    padding = (2, 0, -1, 1)
    check(
        lambda x, w: x.conv2d(w, padding=padding),
        lambda x, w: F.conv2d(F.pad(x, padding), w),
        (1, 2, 4, 4),
        (2, 2, 2, 3),
    )


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 2, 3, 2), (2, 3, 2, 3), {}),
        (
            (1, 4, 3, 3),
            (4, 1, 3, 2),
            {
                "groups": 2,
                "stride": (2, 3),
                "dilation": (1, 2),
                "padding": 1,
                "output_padding": (1, 2),
            },
        ),
        ((2, 4), (2, 3, 1), {"stride": 2, "output_padding": 1}),
        ((1, 1, 2, 1, 2), (1, 2, 2, 2, 1), {"stride": 2}),
    ],
    ids=str,
)
def test_transposed_convolution_matches_pytorch(device, x, weight, options):
    theirs, bias = (
        in_rank("conv_transpose", len(weight) - 2),
        (weight[1] * options.get("groups", 1),),
    )
    check(
        lambda *a: Tensor.conv_transpose2d(*a, **options),
        lambda *a: theirs(*a, **options),
        x,
        weight,
        bias,
    )


def test_a_convolution_of_small_types_accumulates_widely(device):
    x = Tensor(np.full((1, 3, 1), 100, np.int8))
    assert (x.conv2d(x).dtype, x.conv2d(x).item()) == (dtypes.int32, 30000)
    assert x.half().conv2d(x.half()).dtype is dtypes.float16
    assert (x.half() * 9).conv2d(x.half(), dtype="float32").item() == 270000


def test_convolution_batchnorm_and_relu_are_one_kernel():
    shapes = [(2, 3, 8, 8), (4, 3, 3, 3), (4,), (4,), (4,), (4,)]
    x, weight, *statistics = (
        Tensor(normal(*x, seed=n), device="CPU") for n, x in enumerate(shapes)
    )
    before = GlobalCounters.kernel_count
    x.conv2d(weight, padding=1).batchnorm(*statistics).relu().realize()
    assert GlobalCounters.kernel_count - before == 1


def test_the_batch_and_the_length_may_be_symbolic(device):
    values, weight = normal(3, 2, 9), normal(2, 2, 3)
    for n in (4, 9):
        batch, length = Variable("batch", 1, 3).bind(2), Variable("n", 1, 9).bind(n)
        ours = (
            Tensor(values)[:batch, :, :length]
            .conv2d(Tensor(weight))
            .max_pool2d((2,), ceil_mode=True)
        )
        theirs = F.conv1d(torch.tensor(values[:2, :, :n]), torch.tensor(weight))
        assert_same(ours, F.max_pool1d(theirs, 2, ceil_mode=True))


POOLS = [
    ((1, 2, 5, 6), {"kernel_size": 2}),
    ((1, 1, 6, 5), {"kernel_size": (3, 2), "stride": 2, "padding": 1, "ceil_mode": True}),
    ((2, 7), {"kernel_size": (3,), "stride": 1, "padding": 1}),
    ((1, 1, 3, 4, 3), {"kernel_size": (2, 2, 2), "ceil_mode": True}),
]


@pytest.mark.parametrize(("shape", "options"), POOLS, ids=str)
@pytest.mark.parametrize("counted", [True, False])
def test_average_pool_matches_pytorch(device, shape, options, counted):
    theirs, options = (
        in_rank("avg_pool", max(len(shape) - 2, 1)),
        {**options, "count_include_pad": counted},
    )
    check(lambda x: x.avg_pool2d(**options), lambda x: theirs(x, **options), shape)


@pytest.mark.parametrize(
    ("shape", "options"), [*POOLS, ((1, 1, 6, 6), {"kernel_size": 2, "dilation": 2})], ids=str
)
def test_max_pool_matches_pytorch_also_at_ties(device, shape, options):
    theirs, options = (
        in_rank("max_pool", max(len(shape) - 2, 1)),
        {**options, "return_indices": True},
    )
    check(lambda x: x.max_pool2d(**options), lambda x: theirs(x, **options), normal(*shape).round())


def test_max_pool_passes_nan_on_and_never_picks_padding(device):
    check(
        lambda x: x.max_pool2d((2,), padding=1, return_indices=True),
        lambda x: F.max_pool1d(x, 2, padding=1, return_indices=True),
        [[-inf, 1.0, nan, -5.0]],
    )
    assert Tensor([-7, -8], dtype=dtypes.int8).max_pool2d((2,), padding=1).tolist() == [-7, -8]


def test_max_pool_has_a_second_gradient(device):
    def ours(x):
        return (x.max_pool2d() ** 3).sum().gradient(x)[0]

    def theirs(x):
        return torch.autograd.grad((F.max_pool2d(x, 2) ** 3).sum(), x, create_graph=True)[0]

    check(ours, theirs, (1, 2, 4))


@pytest.mark.parametrize(
    ("size", "options"), [(4, {"padding": 1}), (5, {"output_size": (1, 2, 5, 5)})]
)
def test_max_unpool_matches_pytorch(device, size, options):
    padding = options.get("padding", 0)
    check(
        lambda x: Tensor.max_unpool2d(
            *x.max_pool2d(padding=padding, return_indices=True), **options
        ),
        lambda x: F.max_unpool2d(
            *F.max_pool2d(x, 2, padding=padding, return_indices=True), 2, **options
        ),
        (1, 2, size, size),
    )


@pytest.mark.parametrize(
    ("mode", "corners"),
    [("linear", False), ("linear", True), ("nearest", None), ("nearest-exact", None)],
)
@pytest.mark.parametrize(("old", "new"), [((4, 7), (9, 3)), ((3, 1, 2), (1, 2, 4))], ids=str)
def test_interpolate_matches_pytorch(device, mode, corners, old, new):
    their_mode = {2: "bilinear", 3: "trilinear"}[len(old)] if mode == "linear" else mode
    check(
        lambda x: x.interpolate(new, mode, bool(corners)),
        lambda x: F.interpolate(x, new, mode=their_mode, align_corners=corners),
        (1, 2, *old),
    )


def test_interpolated_integers_are_rounded(device):
    result = Tensor([0, 255], dtype=dtypes.uint8).interpolate((4,))
    assert (result.dtype, result.tolist()) == (dtypes.uint8, [0, 64, 191, 255])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: x.conv2d(Tensor.ones(2, 3, 1, 1)),
            RuntimeError,
            r"\(1, 2, 4, 4\).*\(2, 3, 1, 1\)",
        ),
        (lambda x: x.conv2d(Tensor.ones(3, 1, 1, 1), groups=2), RuntimeError, "groups=2"),
        (lambda x: x.conv2d(Tensor.ones(1, 2, 5, 5)), RuntimeError, r"\(5, 5\).*\(1, 2, 4, 4\)"),
        (lambda x: x.conv2d(x, Tensor.ones(2)), RuntimeError, r"bias \(2,\)"),
        (lambda x: x.conv2d(x, stride=0), RuntimeError, "stride"),
        (lambda x: x.conv2d(x, padding=(1, 1, 1)), RuntimeError, "padding"),
        (lambda x: x.conv2d(x, padding="same"), TypeError, "padding"),
        (lambda x: x.conv_transpose2d(x), RuntimeError, "do not fit"),
        (lambda x: x.conv_transpose2d(x.T, padding=4), RuntimeError, "no output"),
        (lambda x: x.max_pool2d(5), RuntimeError, "does not fit"),
        (lambda x: x[0, 0, 0].avg_pool2d(), RuntimeError, r"\(4,\)"),
        (lambda x: x.max_unpool2d(x[0].int()), RuntimeError, r"\(2, 4, 4\)"),
        (lambda x: x.interpolate((2, 2), "cubic"), ValueError, "cubic"),
        (lambda x: x.interpolate((2, 2), "nearest", True), ValueError, "align_corners"),
        (lambda x: x.interpolate((0, 2)), RuntimeError, r"\(0, 2\)"),
    ],
)
def test_bad_windows_raise_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones(1, 2, 4, 4))
