"""Our tables and the simulator's matrix instructions, each against the layouts of CUTLASS."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from ptx_runs import run
from tinygrad_nv.compiler import ARCHITECTURES, NVCompiler
from tinygrad_nv.tensor_cores import tensor_cores

from tinycore import Context, dtypes

RECORDED = json.loads(Path(__file__).with_name("fragments.json").read_text())
PLACES = {name: np.reshape(places, (32, -1)) for name, places in RECORDED.items()}
ROWS = {row.name: row for capability in (75, 90) for row in tensor_cores(capability, tf32=True)}
TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "f32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "s8": torch.int8,
    "u8": torch.uint8,
    "s32": torch.int32,
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("role", ["left", "right", "result"])
def test_each_row_has_the_layouts_of_cutlass(name, role):
    row = ROWS[name]
    layout, width = getattr(row, role), row.depth if role == "left" else row.columns
    ours = np.array([[layout.place(lane, i) for i in range(layout.count)] for lane in range(32)])
    assert_array_equal(ours @ [width, 1], PLACES[f"{name} {role}"])


def factors(arch):
    return {row.factor for row in NVCompiler(arch).target.tensor_cores}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_float32_factors_are_rounded_only_when_asked_for(arch):
    assert dtypes.float32 not in factors(arch)
    with Context(ALLOW_TF32=1):
        assert (dtypes.float32 in factors(arch)) == (arch != "sm_75")


@pytest.mark.parametrize("name", [x.split()[0] for x in PLACES if x.endswith("result")])
def test_the_simulators_mma_takes_fragments_as_cutlass_lays_them_out(name):
    m, n, k = map(int, re.findall(r"\d+", name)[:3])
    total, factor = name.split(".")[3:5]
    random, lowest = np.random.default_rng(0), 0 if factor == "u8" else -4
    a, b, c = (random.integers(lowest, 5, (2, *shape)) for shape in ((m, k), (k, n), (m, n)))

    def words(matrices, role, kind):
        held = matrices.reshape(2, -1)[:, PLACES[f"{name} {role}"]].reshape(64, -1)
        return torch.tensor(held).to(TYPES[kind]).contiguous().view(torch.int32).numpy()

    fragments = [words(a, "left", factor), words(b, "right", factor), words(c, "result", total)]
    data, ends = np.hstack(fragments), np.cumsum([x.shape[1] for x in fragments])
    left, right, sums = (", ".join(f"%r{i}" for i in x) for x in np.split(range(ends[2]), ends[:2]))
    lines = [f"mad.wide.u32 %d0, %me, {4 * ends[2]}, %data;"]
    lines += [f"ld.global.b32 %r{i}, [%d0+{4 * i}];" for i in range(ends[2])]
    lines += [f"mma.sync.aligned.{name} {{{sums}}}, {{{left}}}, {{{right}}}, {{{sums}}};"]
    lines += [f"st.global.b32 [%d0+{4 * i}], %r{i};" for i in range(ends[2])]
    run("".join(lines), data)
    assert_array_equal(data[:, ends[1] :], words(a @ b + c, "result", total))


@pytest.mark.parametrize("form", [x.split()[1] for x in PLACES if x.startswith("ldmatrix")])
def test_the_simulators_ldmatrix_deals_rows_as_cutlass_says(form):
    count, data = int(form[1]), np.arange(256, dtype=np.uint16).reshape(32, 8)
    expected = data[np.arange(32) ^ 21].ravel()[PLACES[f"ldmatrix {form}"]]
    registers = ", ".join(f"%r{i}" for i in range(count))
    body = f"""
        mad.wide.u32 %d0, %me, 16, %data;
        mad.lo.u32 %r8, %me, 16, %tile;
        cp.async.cg.shared.global [%r8], [%d0], 16; cp.async.wait_all; bar.sync 0;
        xor.b32 %r8, %r8, {21 * 16};
        ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {{{registers}}}, [%r8];
        st.global.v4.b32 [%d0], {{%r0, %r1, %r2, %r3}};"""
    run(body, data, block=32)
    assert_array_equal(data[:, : 2 * count], expected)
