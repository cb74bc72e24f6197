"""Sums of products of narrow types use the processor's dot instructions.

The variants that this host may lack are compiled, and their lowered kernels are interpreted.
"""

import contextlib

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

from tinycore import Context, Tensor, TinyJit
from tinycore.backend import compile_llvm
from tinycore.runtime import command_list, programs, selection
from tinycore.runtime.devices.python import PythonDevice, ReferenceCompiler
from tinygrad_cpu.compiler.compiler import CPUCompiler
from tinygrad_cpu.compiler.machines import machine_for

VARIANTS = [
    ("avx2", (), "int8", "pmaddwd"),
    ("avx2", ("+avxvnni",), "int8", "vpdpwssd"),
    ("avx512", ("+avx512vnni",), "uint8", "vpdpwssd"),
    ("avx512", ("+avx512bf16",), "bfloat16", "vdpbf16ps"),
    ("neon", ("+dotprod",), "int8", "sdot"),
    ("neon", ("+bf16",), "bfloat16", "bfdot"),
]


def product_is_right(dtype):
    random, low = np.random.default_rng(0), 0 if dtype == "uint8" else -128
    w, x = random.integers(low, low + 256, (7, 333)), random.integers(low, low + 256, 333)
    total = "float32" if dtype == "bfloat16" else "int32"
    left, right = (Tensor(a).cast(dtype).realize() for a in (w, x))
    assert_array_equal(left.matmul(right, dtype=total).numpy(), w @ x)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "bfloat16"])
def test_the_host_gives_the_exact_sum(dtype):
    with Context(DEV="CPU", SPEC=1):
        product_is_right(dtype)


@contextlib.contextmanager
def interpreted(monkeypatch, arch, features, name):
    """Runs kernels as lowered for another machine. Gives a function for the last one's assembly."""
    machine = machine_for(arch, runs_here=False)
    machine = machine._replace(features=machine.features + features)
    compiler = CPUCompiler(machine)
    monkeypatch.setitem(selection._opened, name, PythonDevice(ReferenceCompiler(compiler)))
    kernels, load = [], command_list.load_kernel
    monkeypatch.setattr(command_list, "load_kernel", lambda *x: kernels.append(x[0]) or load(*x))

    def assembly():
        source = programs.compile_kernel(kernels[-1], compiler).source
        return compile_llvm(
            source, machine.triple, machine.cpu, machine.features, assembly=True
        ).decode()

    with Context(DEV=name, SPEC=1):
        yield assembly


@pytest.mark.parametrize("number", range(len(VARIANTS)))
def test_each_instruction_is_selected_and_its_kernel_means_the_right_thing(monkeypatch, number):
    arch, features, dtype, instruction = VARIANTS[number]
    with interpreted(monkeypatch, arch, features, f"PYTHON:{40 + number}") as assembly:
        product_is_right(dtype)
    assert instruction in assembly()


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape)
    values.flat[:16] = limits.min or limits.max  # the products that a saturating instruction loses
    return values, Tensor(values, dtype=dtype).realize()


def matmul_is_right(left, right, rows, depth, columns, calls=1):
    (a, x), (b, w) = integers(left, rows, depth), integers(right, depth, columns)
    product = TinyJit(lambda x: x.int() @ w.int())
    for _ in range(calls):  # a replay reads packed weights
        assert_array_equal(product(x).numpy(), (a @ b).astype(np.int32))


@pytest.mark.parametrize(
    "case",
    [
        ("uint8", "int8", 13, 64, 80),
        ("uint8", "int8", 50, 37, 16),
        ("int8", "uint8", 20, 4200, 24),
        ("int8", "int8", 9, 31, 130),
        ("int16", "int16", 17, 10, 33),
    ],
)
def test_a_matmul_of_narrow_integers_is_exact(case):
    with Context(DEV="CPU", SPEC=1):
        matmul_is_right(*case, calls=3)


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["first", "last"])
def test_a_padded_convolution_of_bytes_is_exact(order, channels):
    with Context(DEV="CPU", SPEC=1):
        a, x = integers("uint8", 2, channels, 9, 10)
        b, w = integers("int8", 20, channels, 3, 3)
        windows = sliding_window_view(np.pad(a, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
        expected = np.einsum("ncyxij,ocij->noyx", windows, b).transpose(order)
        back = np.argsort(order).tolist()
        convolve = TinyJit(lambda x: x.permute(back).conv2d(w, padding=1).permute(order))
        for _ in range(3):
            assert_array_equal(convolve(x.permute(order).contiguous()).numpy(), expected)


TILES = [
    ("sse4", (), "int8", "int8", "pmaddwd"),
    ("avx2", (), "uint8", "int8", "vpmaddwd"),
    ("avx2", ("+avxvnni",), "uint8", "int8", "vpdpbusd"),
    ("avx512", (), "int16", "int8", "vpmaddwd"),
    ("avx512", ("+avx512vnni",), "int8", "uint8", "vpdpbusd"),
    ("avx512", ("+avx512vnni",), "int16", "int16", "vpdpwssd"),
    ("neon", ("+dotprod",), "int8", "int8", "sdot"),
    ("neon", ("+dotprod",), "uint8", "uint8", "udot"),
    ("neon", ("+i8mm",), "uint8", "int8", "usdot"),
]


@pytest.mark.parametrize("number", range(len(TILES)))
def test_each_instruction_is_selected_for_a_tile(monkeypatch, number):
    arch, features, left, right, instruction = TILES[number]
    with interpreted(monkeypatch, arch, features, f"PYTHON:{60 + number}") as assembly:
        matmul_is_right(left, right, 9, 32, 40)
    assert instruction in assembly()
