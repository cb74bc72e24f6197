"""Compiles CUTLASS's layouts, and records which lane holds which element of a matrix instruction.

    python tools/record_fragments.py CUTLASS

The argument is a checkout of github.com/NVIDIA/cutlass. It needs nvcc. The result is
tests/fragments.json: for each lane and element, the position in the matrix, row by row; and for
`ldmatrix`, which 16-bit number it is among the rows that the lanes point at.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tinygrad_nv.compiler.tools import require_tool

PRODUCTS = {
    "m16n8k8.row.col.f32.f16.f16.f32": "SM75_16x8x8_F32F16F16F32_TN",
    "m8n8k16.row.col.s32.s8.s8.s32": "SM75_8x8x16_S32S8S8S32_TN",
    "m8n8k16.row.col.s32.u8.u8.s32": "SM80_8x8x16_S32U8U8S32_TN",
    "m16n8k16.row.col.f32.f16.f16.f32": "SM80_16x8x16_F32F16F16F32_TN",
    "m16n8k16.row.col.f16.f16.f16.f16": "SM80_16x8x16_F16F16F16F16_TN",
    "m16n8k8.row.col.f32.bf16.bf16.f32": "SM80_16x8x8_F32BF16BF16F32_TN",
    "m16n8k16.row.col.f32.bf16.bf16.f32": "SM80_16x8x16_F32BF16BF16F32_TN",
    "m16n8k4.row.col.f32.tf32.tf32.f32": "SM80_16x8x4_F32TF32TF32F32_TN",
    "m16n8k8.row.col.f32.tf32.tf32.f32": "SM80_16x8x8_F32TF32TF32F32_TN",
    "m16n8k16.row.col.s32.s8.s8.s32": "SM80_16x8x16_S32S8S8S32_TN",
    "m16n8k32.row.col.s32.s8.s8.s32": "SM80_16x8x32_S32S8S8S32_TN",
    "m16n8k32.row.col.s32.u8.u8.s32": "SM80_16x8x32_S32U8U8S32_TN",
    "m16n8k32.row.col.f32.e4m3.e4m3.f32": "SM89_16x8x32_F32E4M3E4M3F32_TN",
    "m16n8k32.row.col.f32.e5m2.e5m2.f32": "SM89_16x8x32_F32E5M2E5M2F32_TN",
}
LOADS = {f"x{count}": f"SM75_U32x{count}_LDSM_N" for count in (1, 2, 4)}
LOADS |= {f"x{count}.trans": f"SM75_U16x{2 * count}_LDSM_T" for count in (1, 2, 4)}

# CuTe counts down the columns of (M, K), (N, K) and (M, N). A copy's layout counts bits.
PROGRAM = r"""
#include <cstdio>
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm89.hpp>
using namespace cute;
template <class L, class F> void show(const char *name, const char *role, int step, F place) {
  printf("%s %s", name, role);
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < size<1>(L{}); i += step) printf(" %d", place(int(L{}(lane, i))));
  puts("");
}
template <class Op> void show_mma(const char *name) {
  using T = MMA_Traits<Op>;
  typename T::Shape_MNK shape;
  int m = get<0>(shape), n = get<1>(shape), k = get<2>(shape);
  show<typename T::ALayout>(name, "left", 1, [=](int i) { return i % m * k + i / m; });
  show<typename T::BLayout>(name, "right", 1, [=](int i) { return i; });
  show<typename T::CLayout>(name, "result", 1, [=](int i) { return i % m * n + i / m; });
}
template <class Op> void load(const char *name) {
  show<typename Copy_Traits<Op>::DstLayout>("ldmatrix", name, 16, [](int i) { return i / 16; });
}
int main() { CALLS }
"""


def main(cutlass: Path) -> None:
    calls = [f'show_mma<{op}>("{name}");' for name, op in PRODUCTS.items()]
    calls += [f'load<{op}>("{name}");' for name, op in LOADS.items()]
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "layouts.cu"), Path(folder, "layouts")
        source.write_text(PROGRAM.replace("CALLS", "\n".join(calls)))
        flags = ["-std=c++17", "-w", "--expt-relaxed-constexpr", f"-I{cutlass / 'include'}"]
        subprocess.run([require_tool("nvcc"), *flags, source, "-o", program], check=True)
        printed = subprocess.run([program], check=True, capture_output=True, text=True).stdout
    lines = [
        f'"{name} {role}": {json.dumps(list(map(int, places)), separators=(",", ":"))}'
        for name, role, *places in map(str.split, printed.splitlines())
    ]
    record = Path(__file__).parent.parent / "tests" / "fragments.json"
    record.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
