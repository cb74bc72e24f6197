import math
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tinycore import Context, GlobalCounters, Tensor, TinyJit, Variable, dtypes
from tinycore.ir.uop import live_node_count

# Counter, key and result, each with word 0 first. From the file kat_vectors of Random123.
KNOWN_ANSWERS = [
    ((0x00000000, 0x00000000), (0x00000000, 0x00000000), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
]


@pytest.fixture(autouse=True)
def seeded():
    Tensor.manual_seed(5)
    with Context(DEV="CPU"):
        yield


def assert_distributed(samples, cdf):
    """Kolmogorov's test, at a level of 0.001."""
    ordered = np.sort(samples.numpy().astype(np.float64).ravel())
    distance = np.abs(cdf(ordered) - (np.arange(ordered.size) + 0.5) / ordered.size).max()
    assert distance < 1.95 / math.sqrt(ordered.size)


def normal_cdf(x):
    return torch.special.ndtr(torch.from_numpy(x)).numpy()


def assert_frequencies(samples, chances):
    counts, chances = np.bincount(samples.ravel(), minlength=len(chances)), np.array(chances)
    spread = np.sqrt(samples.size * chances * (1 - chances))
    assert (np.abs(counts - samples.size * chances) <= 4.5 * spread).all(), counts


def test_threefry_gives_the_published_answers(device):
    counters, keys, results = np.array(KNOWN_ANSWERS, "<u4").view("<u8")[..., 0].T
    assert_array_equal(Tensor(counters).threefry(Tensor(keys)).numpy(), results)


def test_a_draw_encrypts_each_position_with_a_key_that_steps_on_from_the_seed(device):
    Tensor.manual_seed(0)
    assert Tensor.rand().item() == (KNOWN_ANSWERS[0][2][0] >> 8) / 2**24
    bits = Tensor(np.arange(6, dtype=np.uint64)).threefry(0x9E3779B97F4A7C15).numpy()
    assert_array_equal(Tensor.rand(2, 3).numpy().ravel(), (bits % 2**32 >> 8) / 2**24)


def test_every_device_gives_the_same_stream():
    def draws(device):
        weights = Tensor([1.0, 2.0, 3.0, 4.0], device=device)
        return [
            Tensor.rand(3, 7, device=device),
            Tensor.rand(5, dtype="float64", device=device),
            Tensor.randint(9, low=-5, high=1000, device=device),
            Tensor.randperm(11, device=device),
            weights.multinomial(3),
            weights.multinomial(9, replacement=True),
        ]

    for here, there in zip(draws("PYTHON"), draws("CPU")):
        assert_array_equal(here.numpy(), there.numpy(), strict=True)
    normals = [Tensor.randn(20, device=device).numpy() for device in ("PYTHON", "CPU")]
    assert_allclose(*normals, atol=1e-5)


def test_a_seed_fixes_the_numbers_whenever_they_are_computed(device):
    early, late = Tensor.rand(4), Tensor.rand(4)
    Tensor.manual_seed(5)
    expected = [Tensor.rand(4).tolist() for _ in range(2)]
    Tensor.manual_seed(-(2**70) + 6)
    assert [late.tolist(), early.tolist()] == expected[::-1]
    assert Tensor.rand(4).tolist() not in expected
    assert expected[0] != expected[1]


def test_replays_draw_what_plain_calls_would_and_follow_a_new_seed(device):
    def noise():
        return Tensor.rand(3) + Tensor.randint(3)

    expected = [noise().tolist() for _ in range(6)]
    jitted = TinyJit(noise)
    for _ in range(2):
        Tensor.manual_seed(5)
        assert [call().tolist() for call in [jitted] * 4 + [noise, jitted]] == expected


def test_a_stream_that_starts_in_a_capture_still_advances():
    script = """
from tinycore import Tensor, TinyJit
calls = []
def late():
    calls.append(1)
    return Tensor.rand(3) if len(calls) > 1 else Tensor.zeros(3)
jitted = TinyJit(late)
print(len({tuple(jitted().tolist()) for _ in range(5)}), Tensor.get_rng_state().tolist()[1])
"""
    runs = [subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(2)]
    assert [distinct for distinct, _ in runs] == [b"5", b"5"]
    assert runs[0][1] != runs[1][1], "with no seed, each process has its own"


def test_a_saved_state_resumes_the_stream_in_replays_and_on_other_devices():
    jitted = TinyJit(lambda: Tensor.rand(3))
    for _ in range(3):
        jitted()
    state = Tensor.get_rng_state()
    expected = [jitted().tolist() for _ in range(2)]
    Tensor.manual_seed(99)
    Tensor.set_rng_state(state)
    assert [jitted().tolist() for _ in range(2)] == expected
    Tensor.set_rng_state(state, "PYTHON")
    assert Tensor.rand(3, device="PYTHON").tolist() == expected[0]
    with pytest.raises(ValueError, match="version 7"):
        Tensor.set_rng_state(Tensor([7, 0], dtype="uint64"))
    with pytest.raises(ValueError, match="two uint64s"):
        Tensor.set_rng_state(Tensor([1.0]))


def test_unread_draws_leave_no_chain_behind():
    Tensor.rand(3).realize()
    before = live_node_count()
    for _ in range(300):
        Tensor.rand(3)
    assert live_node_count() < before + 100
    last = Tensor.rand(3)
    GlobalCounters.reset()
    last.realize()
    assert GlobalCounters.kernel_count == 1


def test_threads_share_out_one_stream():
    expected = sorted(Tensor.rand(2).tolist() for _ in range(120))
    Tensor.manual_seed(5)
    drawn = []

    def draw():
        drawn.extend([Tensor.rand(2, device="CPU") for _ in range(30)])

    threads, interval = [threading.Thread(target=draw) for _ in range(4)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(x.tolist() for x in drawn) == expected


@pytest.mark.parametrize("dtype", dtypes.floats, ids=repr)
def test_rand_is_even_over_the_steps_of_its_type_and_stays_below_one(dtype):
    x = Tensor.rand(20000, dtype=dtype)
    values, step = x.numpy().astype(np.float64), 2.0 ** -(dtypes.finfo(dtype)[1] + 1)
    assert x.dtype is dtype
    assert values.min() >= 0 and values.max() < 1
    assert_frequencies((values * 8).astype(int), [1 / 8] * 8)
    assert_frequencies((values / step % 2).astype(int), [0.5, 0.5])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_normal_numbers_follow_the_normal_distribution(dtype):
    assert_distributed(Tensor.randn(200, 100, dtype=dtype), normal_cdf)
    shifted = Tensor.normal(20000, mean=3, std=0.5, dtype=dtype)
    assert shifted.dtype.name == dtype
    assert_distributed(shifted, lambda x: normal_cdf((x - 3) / 0.5))


def test_neighbouring_elements_and_draws_are_uncorrelated():
    first, second = Tensor.randn(40000).numpy(), Tensor.randn(40000).numpy()
    correlations = np.corrcoef([first[1:], first[:-1], second[1:], second[:-1]])
    assert np.abs(correlations - np.eye(4)).max() < 0.02


def test_uniform_stays_below_its_upper_limit():
    assert_distributed(Tensor.uniform(20000, low=-2, high=6), lambda x: (x + 2) / 8)
    assert_distributed(Tensor.uniform(20000, low=-3e38, high=3e38), lambda x: x / 6e38 + 0.5)
    coarse = Tensor.uniform(2000, low=1024, high=1028, dtype="float16")
    assert set(coarse.tolist()) == {1024, 1025, 1026, 1027}
    assert set(Tensor.uniform(200, low=-2, high=1, dtype="int32").tolist()) == {-2, -1, 0}


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("int32", -3, 4),
        ("int8", -128, 128),
        ("int32", 2**31 - 6, 2**31),
        ("int64", -(2**50), 2**50),
        ("uint64", 0, 2**64),
    ],
)
def test_randint_is_even_in_its_high_and_low_digits(dtype, low, high):
    x = Tensor.randint(8000, low=low, high=high, dtype=dtype)
    offsets, bins = [value - low for value in x.tolist()], min(high - low, 8)
    assert x.dtype.name == dtype
    assert_frequencies(np.array([at * bins // (high - low) for at in offsets]), [1 / bins] * bins)
    assert_frequencies(np.array([at % bins for at in offsets]), [1 / bins] * bins)


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("scaled_uniform", 20000**-0.5),
        ("glorot_uniform", math.sqrt(6 / 300)),
        ("kaiming_uniform", torch.nn.init.calculate_gain("leaky_relu", 0.01) * math.sqrt(3 / 200)),
    ],
)
def test_uniform_initialisers_have_their_bounds(name, bound):
    assert_distributed(getattr(Tensor, name)(100, 20, 10), lambda x: x / bound / 2 + 0.5)
    assert getattr(Tensor, name)(3, 0).numpy().shape == (3, 0)


def test_kaiming_normal_has_the_variance_of_pytorchs():
    deviation = torch.nn.init.calculate_gain("leaky_relu", 2) / math.sqrt(200)
    assert_distributed(Tensor.kaiming_normal(100, 200, a=2), lambda x: normal_cdf(x / deviation))


def test_randperm_gives_every_order_equally_often():
    assert sorted(Tensor.randperm(1000).tolist()) == list(range(1000))
    jitted = TinyJit(lambda: Tensor.randperm(3))
    orders = np.unique([jitted().numpy() for _ in range(600)], axis=0, return_inverse=True)[1]
    assert_frequencies(orders, [1 / 6] * 6)
    assert Tensor.randperm(0).tolist() == []


def test_multinomial_follows_its_weights():
    chances = np.array([0, 0.1, 0.5, 0, 0.15, 0.25, 0])
    weights = Tensor(chances * 7, dtype="float32")
    assert_frequencies(weights.multinomial(20000, replacement=True).numpy(), chances)
    rows = Tensor.stack(weights, weights.flip(0)).multinomial(10000, replacement=True).numpy()
    assert_frequencies(rows[1], chances[::-1])
    assert_frequencies(weights.expand(10000, 7).multinomial().numpy(), chances)
    drawn = weights.expand(10000, 7).multinomial(4).numpy()
    assert (np.sort(drawn) == [1, 2, 4, 5]).all()
    assert_frequencies(drawn[drawn[:, 0] == 2, 1], [0, 0.2, 0, 0, 0.3, 0.5, 0])


def test_dropout_acts_only_in_training_and_its_gradient_has_the_same_mask():
    x = Tensor.full((20000,), 3.0, requires_grad=True)
    assert (x.dropout(0.25).numpy() == 3).all()
    with Tensor.train():
        dropped = x.dropout(0.25)
        assert Tensor([math.inf, 1.0]).dropout(1).tolist() == [0, 0]
        assert x.half().dropout().dtype is dtypes.float16
    assert set(dropped.tolist()) == {0, 4}
    assert_frequencies(dropped.numpy().astype(int) // 4, [0.25, 0.75])
    dropped.sum().backward()
    assert_allclose(x.grad.numpy(), dropped.numpy() / 3)


def test_training_mode_is_a_block_a_decorator_and_a_setting():
    assert Tensor.train()(lambda: Tensor.training)() is True
    with Context():
        Tensor.training = True
        assert 0 in Tensor.ones(100).dropout()
        with Tensor.train(False):
            assert not Tensor.training
    assert not Tensor.training


def test_like_forms_and_keywords(device):
    x = Tensor.zeros(2, 3, dtype="float16", device="PYTHON")
    for y in (x.rand_like(), x.randn_like()):
        assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)
    assert x.randn_like(dtype="float64").dtype is dtypes.float64
    assert Tensor.rand().numpy().shape == ()
    assert Tensor.randn((2, 0)).numpy().shape == (2, 0)
    weight = Tensor.kaiming_uniform(2, 3, requires_grad=True)
    (weight * 2).sum().backward()
    assert weight.grad.tolist() == [[2] * 3] * 2


def test_a_symbolic_shape_gets_the_numbers_of_its_present_size(device):
    expected = Tensor.rand(2, 3).numpy()
    Tensor.manual_seed(5)
    assert_array_equal(Tensor.rand(2, Variable("n", 1, 8).bind(3)).numpy(), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Tensor.rand(2, dtype="int32"), ValueError, "randint"),
        (lambda: Tensor.rand(-1), ValueError, "negative"),
        (lambda: Tensor.randint(2, dtype="float32"), TypeError, "integers"),
        (lambda: Tensor.randint(2, low=3, high=3), ValueError, "3 and 3"),
        (lambda: Tensor.randint(2, high=300, dtype="uint8"), ValueError, "cannot hold"),
        (lambda: Tensor.randperm(300, dtype="uint8"), ValueError, "cannot hold"),
        (lambda: Tensor.uniform(2, low=1, high=0), ValueError, "1 and 0"),
        (lambda: Tensor.normal(2, std=-1), ValueError, "std"),
        (lambda: Tensor.ones(2).dropout(1.5), ValueError, "1.5"),
        (lambda: Tensor.ones(2).multinomial(3), RuntimeError, "without replacement"),
        (lambda: Tensor.ones(2, 2, 2).multinomial(), RuntimeError, r"\(2, 2, 2\)"),
        (lambda: Tensor.manual_seed(0.5), TypeError, "integer"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
