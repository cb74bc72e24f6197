"""The simulator runs what nvcc makes of programs.cu."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from ptx_runs import launch
from tinygrad_nv.compiler.tools import nvcc


@pytest.fixture(scope="module")
def ptx():
    return nvcc(Path(__file__).with_name("programs.cu").read_text(), "sm_89")


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_a_grid_strides_over_an_array_of_odd_length(ptx, random):
    x, y = random.standard_normal((2, 50_001), np.float32)
    expected = y + 1.5 * x.astype(float)
    launch(ptx, "saxpy", 200, 100, y, np.int32(len(y)), x, np.float32(1.5))
    assert_array_equal(y, expected.astype(np.float32))


def test_threads_leave_a_loop_at_different_times(ptx):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    out = np.zeros(150, np.int32)
    launch(ptx, "collatz", 3, 50, out)
    assert out.tolist() == [steps(n) for n in range(1, 151)]


def test_each_thread_has_local_memory_of_its_own(ptx, random):
    rows = random.integers(-999, 999, (66, 19), np.int16)
    expected = np.sort(rows)
    launch(ptx, "sort_rows", 2, 33, rows, np.int32(19))
    assert_array_equal(rows, expected)


def test_blocks_reduce_through_dynamic_shared_memory(ptx, random):
    x, sums = random.standard_normal((5, 128)), np.zeros(5)
    launch(ptx, "block_sums", 5, 128, sums, x, shared_bytes=128 * 8)
    assert_allclose(sums, x.sum(1), rtol=1e-13)


def test_warps_shuffle_and_vote(ptx, random):
    x, out = random.integers(-99, 99, (12, 32), np.int32), np.zeros((12, 32, 7), np.int32)
    launch(ptx, "warps", 4, 96, out, x)
    lanes = np.arange(32)
    expected = [
        x.cumsum(1),
        x.max(1, keepdims=True),
        x[:, lanes // 8 * 8 + 3],
        x[:, np.where(lanes % 16 < 14, lanes + 2, lanes)],
        ((x > 0) << lanes).sum(1, keepdims=True).astype(np.int32),
        (x > -95).all(1, keepdims=True),
        (x > 95).any(1, keepdims=True),
    ]
    assert_array_equal(out, np.stack(np.broadcast_arrays(*expected), 2))


@pytest.mark.parametrize(("width", "passes_per_read"), [(32, 32), (33, 1)])
def test_padding_a_tile_removes_its_bank_conflicts(ptx, random, width, passes_per_read):
    x, out = random.standard_normal((64, 96), np.float32), np.zeros((96, 64), np.float32)
    counts = launch(ptx, f"transpose_{width}", (3, 2), (32, 32), out, x, profile=True)
    assert_array_equal(out, x.T)
    assert counts.bank_conflicts == x.size // 32 * (passes_per_read - 1)
    assert counts.global_loads == {4: x.size}
    assert counts.instructions["bar.sync"] == x.size // 32


def test_a_pipeline_of_asynchronous_copies_runs(ptx, random):
    x = random.integers(0, 999, (5, 64, 4), np.int32)
    out = np.zeros_like(x)
    launch(ptx, "reverse_tiles", 1, 64, out, x, np.int32(5))
    assert_array_equal(out, x[:, ::-1])


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def integer_results(a, b):
    x, y, low, high = signed(a, 32), signed(b, 32), a % 2**32, b % 2**32
    both = (high << 32 | low).to_bytes(8, "little")
    return [
        quotient(a, b),
        a - quotient(a, b) * b,
        a * b >> 64,
        signed((a % 2**64) * (b % 2**64) >> 64, 64),
        quotient(x, y),
        x - quotient(x, 7) * 7,
        x * y >> 32,
        x * y,
        a >> (y & 63),
        low >> (y & 31),
        (a % 2**64).bit_count(),
        32 - low.bit_length(),
        int.from_bytes([both[i] for i in (1, 4, 2, 6)], "little"),
        ((high << 32 | low) << (a >> 40 & 31) >> 32) % 2**32,
        5 + sum(signed(p, 8) * signed(q, 8) for p, q in zip(both, both[4:])),
        signed(x << 9, 32) >> 20,
        abs(signed(x, 16)),
        min(low, high),
    ]


def test_integer_instructions_agree_with_python(ptx, random):
    pairs = random.integers(-(2**63), 2**63, (256, 2)) >> random.integers(0, 63, (256, 2))
    pairs[:, 1] |= 1
    out = np.zeros((256, 18), np.int64)
    launch(ptx, "integers", 2, 128, out, pairs)
    assert out.tolist() == [integer_results(a, b) for a, b in pairs.tolist()]


def test_cudas_math_library_gives_its_documented_accuracy(ptx, random):
    x, out = random.normal(0, 4, 512).astype(np.float32), np.zeros((512, 12), np.float32)
    launch(ptx, "functions", 4, 128, out, x)
    squares, x = (x * x).astype(float), x.astype(float)
    expected = [
        np.exp(x),
        np.log(squares),
        np.tanh(x),
        list(map(math.erf, x)),
        abs(x) ** 0.5,
        1 / x,
    ]
    expected += [np.arctan(x), np.exp(x), np.floor(x), np.rint(x), np.minimum(x, 0.5), x.clip(0, 1)]
    assert_allclose(out.T, expected, rtol=3 * 2.0**-23)


def test_narrow_floats_round_as_pytorchs_do(ptx, random):
    x = (random.standard_normal(1024) * 2.0 ** random.integers(-28, 20, 1024)).astype(np.float32)
    x[:8] = 0, -0.0, np.inf, -np.inf, np.nan, 1 + 2**-8, 1 + 3 * 2**-11, 3e38
    out = np.zeros((1024, 7), np.float32)
    launch(ptx, "roundings", 4, 256, out, x)
    t = torch.tensor(x)
    expected = [
        t.half(),
        t.bfloat16(),
        t.clamp(-448, 448).to(torch.float8_e4m3fn),
        t.clamp(-57344, 57344).to(torch.float8_e5m2),
        t.half() * 3,
        (t.view(torch.int32) & -65536).view(torch.float32),
        t.nan_to_num(0).clamp(-(2.0**31), 2.0**31).trunc(),
    ]
    assert_array_equal(out.T, [column.float().numpy() for column in expected])


@pytest.mark.parametrize(
    ("name", "m", "n", "factor", "total"),
    [
        ("wmma_half", 16, 16, "f2", "f4"),
        ("wmma_tall", 32, 8, "f2", "f2"),
        ("wmma_bfloat", 8, 32, "bfloat16", "f4"),
        ("wmma_bytes", 16, 16, "i1", "i4"),
        ("wmma_tf32", 16, 16, "f4", "f4"),
    ],
)
def test_wmma_multiplies_matrices(ptx, random, name, m, n, factor, total):
    def stored(x):
        if factor == "bfloat16":
            return torch.tensor(x).bfloat16().view(torch.int16).numpy()
        return x.astype(factor)

    a, b, c = (random.integers(-4, 5, shape) for shape in ((64, 48), (96, 48), (64, 96)))
    out, sizes = c.astype(total), np.int32([96, 48])
    launch(ptx, name, 64 // m, 96 // n * 32, out, stored(a), stored(b), *sizes)
    assert_array_equal(out, 2 * (a @ b.T + c))
