"""Sums of products of narrow types use the processor's dot instructions.

The variants that this host may lack are compiled, and their lowered kernels are interpreted.
"""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tinycore import Context, Tensor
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


@pytest.mark.parametrize("number", range(len(VARIANTS)))
def test_each_instruction_is_selected_and_its_kernel_means_the_right_thing(monkeypatch, number):
    arch, features, dtype, instruction = VARIANTS[number]
    machine = machine_for(arch, runs_here=False)
    machine = machine._replace(features=machine.features + features)
    compiler, name = CPUCompiler(machine), f"PYTHON:{40 + number}"
    monkeypatch.setitem(selection._opened, name, PythonDevice(ReferenceCompiler(compiler)))
    kernels, load = [], command_list.load_kernel
    monkeypatch.setattr(command_list, "load_kernel", lambda *x: kernels.append(x[0]) or load(*x))
    with Context(DEV=name, SPEC=1):
        product_is_right(dtype)
    source = programs.compile_kernel(kernels[-1], compiler).source
    assembly = compile_llvm(source, machine.triple, machine.cpu, machine.features, assembly=True)
    assert instruction in assembly.decode()
