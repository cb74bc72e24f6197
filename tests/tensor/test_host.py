import array
from fractions import Fraction

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tinycore import Tensor, dtypes

GRID = np.arange(24).reshape(2, 3, 4) - 5
LAYOUTS = {
    "column major": np.asfortranarray,
    "strided and reversed": lambda x: x[::-1, ::2, 1::2],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], (3, 4)),
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "read-only and unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1),
    "field of a record": lambda x: np.rec.fromarrays([x.astype("i1"), x])["f1"],
    "no axes": lambda x: x[1, 1, 1, ...],
    "scalar": lambda x: x[1, 1, 1],
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["bool", "int16", "uint64", "float16", "float64"])
def test_an_array_reads_the_same_in_any_layout(device, layout, kind):
    given = LAYOUTS[layout](GRID.astype(kind))
    assert_array_equal(Tensor(given).numpy(), np.array(given, kind), strict=True)
    narrowed = torch.tensor(np.array(given, np.float32)).bfloat16().float()
    assert_array_equal(Tensor(given, dtype="bfloat16").numpy(), narrowed.numpy(), strict=True)


def test_arrays_are_copied_on_the_way_in_and_out(device):
    given = np.ones(3, np.float32)
    x = Tensor(given)
    given[0] = x.numpy()[1] = 7
    assert x.tolist() == [1, 1, 1]


def test_any_nonzero_byte_is_a_true(device):
    assert Tensor(np.array([0, 2, 255], np.uint8).view(bool)).int().tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("data", "dtype", "values"),
    [
        ([True, False], dtypes.bool, [True, False]),
        ([True, 2], dtypes.int32, [1, 2]),
        (((1, 2.5),), dtypes.float32, [[1, 2.5]]),
        ([], dtypes.float32, []),
        ([2**40, -1], dtypes.int64, [2**40, -1]),
        ([2**63], dtypes.uint64, [2**63]),
        ([2**63 + 1, 1], dtypes.uint64, [2**63 + 1, 1]),
        ([2**70, 0.5], dtypes.float32, [2**70, 0.5]),
        ([Fraction(1, 2)], dtypes.float32, [0.5]),
        ([np.arange(2), np.arange(2)], dtypes.int32, [[0, 1], [0, 1]]),
        (range(3), dtypes.int32, [0, 1, 2]),
        (b"ab", dtypes.uint8, [97, 98]),
        (memoryview(array.array("h", [1, -2])), dtypes.int16, [1, -2]),
    ],
)
def test_python_data_gets_a_type_that_holds_it(data, dtype, values):
    assert (Tensor(data).dtype, Tensor(data).tolist()) == (dtype, values)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: [[1, 2], [3]], ValueError, "ragged"),
        (lambda: [1, [2]], ValueError, "ragged"),
        (lambda: [Tensor(1), Tensor(2)], TypeError, "Tensor.stack"),
        (lambda: [[1.0, 2.0], [3.0, Tensor(4.0)]], TypeError, "Tensor.stack"),
        (lambda: [1, None], TypeError, "NoneType"),
        (lambda: [1, "2"], TypeError, "str"),
        (lambda: [1j], TypeError, "complex"),
        (lambda: [2**70], OverflowError, "float dtype"),
        (lambda: [2**63, -1], OverflowError, "float dtype"),
        (lambda: np.zeros(2, np.complex64), TypeError, "complex64"),
        (lambda: "weights.bin", TypeError, "nn.state"),
        (lambda: {1, 2}, TypeError, "set"),
    ],
)
def test_data_that_is_no_array_of_numbers_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        Tensor(make())
