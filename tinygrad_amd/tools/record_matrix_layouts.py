"""Records lane layouts from AMD's matrix instruction calculator, for the tests to compare with.

Usage: record_matrix_layouts.py CHECKOUT

CHECKOUT is one of github.com/ROCm/amd_matrix_instruction_calculator, which needs `tabulate`.
"""

from __future__ import annotations

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

RDNA = ["wmma_f32_16x16x16_f16", "wmma_f32_16x16x16_bf16", "wmma_i32_16x16x16_iu8"]
RDNA4 = [*RDNA, "wmma_f32_16x16x16_fp8_fp8", "wmma_f32_16x16x16_bf8_bf8"]
INSTRUCTIONS = {
    **{("RDNA3", wave): RDNA for wave in (32, 64)},
    **{("RDNA4", wave): RDNA4 for wave in (32, 64)},
    ("CDNA2", 64): [
        *("mfma_f32_16x16x16f16", "mfma_f32_16x16x16bf16_1k"),
        *("mfma_f32_16x16x4f32", "mfma_i32_16x16x16i8"),
    ],
    ("CDNA3", 64): [
        *("mfma_f32_16x16x16_f16", "mfma_f32_16x16x16_bf16", "mfma_f32_32x32x8_f16"),
        *("mfma_f32_16x16x4_f32", "mfma_i32_16x16x32_i8"),
        *("mfma_f32_16x16x32_fp8_fp8", "mfma_f32_16x16x32_bf8_bf8"),
    ],
}
PLACE = re.compile(r"v(\d+)\{(\d+)\}(?:\.\[\d+:(\d+)\])?")


def places(cell: str) -> list[tuple[int, int]]:
    """The lane, and the byte in its registers, of each copy of an element."""
    found = PLACE.findall(cell)
    return [(int(lane), 4 * int(register) + int(bit or 0) // 8) for register, lane, bit in found]


def summary(table: list[list[list[tuple[int, int]]]]) -> dict[str, object]:
    """The copies of the first element, and what each bit of a row and of a column adds to them."""
    rows = [table[1 << bit][0][0] for bit in range(len(table).bit_length() - 1)]
    columns = [table[0][1 << bit][0] for bit in range(len(table[0]).bit_length() - 1)]
    for i, row in enumerate(table):
        for j, copies in enumerate(row):
            steps = [x for bit, x in enumerate(rows + columns) if (j * len(table) + i) >> bit & 1]
            if copies != [tuple(map(sum, zip(first, *steps))) for first in table[0][0]]:
                sys.exit("a layout is not a sum of steps")
    return {"copies": table[0][0], "rows": rows, "columns": columns}


def main(checkout: Path) -> None:
    lines = []
    for (family, wave), names in INSTRUCTIONS.items():
        for name, matrix in ((name, matrix) for name in names for matrix in "ABD"):
            command = [sys.executable, str(checkout / "matrix_calculator.py"), "-a", family]
            command += ["-i", f"v_{name}", "-w", str(wave), f"-{matrix}", "-R", "--csv"]
            text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            rows = [row[1:] for row in csv.reader(text.splitlines()) if row and row[0].isdigit()]
            layout = summary([list(map(places, row)) for row in rows])
            lines.append(f'"{family} {wave} {name} {matrix}": {json.dumps(layout)}')
    output = Path(__file__).parent.parent / "tests" / "matrix_layouts.json"
    output.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
