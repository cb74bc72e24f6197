"""The compiler's tables and the simulator's layouts, each against AMD's calculator."""

import json
from pathlib import Path

import numpy as np
import pytest
from tinygrad_amd.simulator.isa.matrices import Shape, factor_places, result_places
from tinygrad_amd.tensor_cores import tensor_cores

RECORDED = json.loads((Path(__file__).parent / "matrix_layouts.json").read_text())
MODES = [("RDNA3", 32), ("RDNA3", 64), ("RDNA4", 32), ("RDNA4", 64), ("CDNA2", 64), ("CDNA3", 64)]
ROWS = [(family, wave, core) for family, wave in MODES for core in tensor_cores(family, wave)]


def letters(name):
    return name.replace("_", "").replace(".", "").replace("1k", "")


def recorded(family, wave, name, matrix):
    """(row, column) by (lane, byte), in the order of the copies."""
    (layout,) = [
        x
        for key, x in RECORDED.items()
        if letters(key) == letters(f"{family} {wave} {name} {matrix}")
    ]
    steps, height = np.array(layout["rows"] + layout["columns"]), 1 << len(layout["rows"])
    return {
        tuple((first + (number >> np.arange(len(steps)) & 1) @ steps).tolist()): divmod(
            number, height
        )[::-1]
        for first in layout["copies"]
        for number in range(1 << len(steps))
    }


def ours(layout, dtype, wave):
    places = np.ndindex(wave, layout.count)
    return {(lane, n * dtype.itemsize): layout.place(lane, n) for lane, n in places}


@pytest.mark.parametrize(("family", "wave", "core"), ROWS, ids=lambda x: getattr(x, "name", x))
def test_a_row_is_the_calculators_with_its_depths_in_one_order_for_both_factors(family, wave, core):
    a, b, d = (recorded(family, wave, core.name, matrix) for matrix in "ABD")
    left, right = ours(core.left, core.factor, wave), ours(core.right, core.factor, wave)
    depths = {k: left[place][1] for place, (_, k) in a.items()}
    assert sorted(depths) == sorted(depths.values()) == list(range(core.depth))
    assert left == {place: (i, depths[k]) for place, (i, k) in a.items()}
    assert right == {place: (depths[k], j) for place, (k, j) in b.items()}
    assert ours(core.result, core.total, wave) == d
    assert family == "RDNA4" or all(k == own for k, own in depths.items())


@pytest.mark.parametrize("key", [key for key in RECORDED if "CDNA2" not in key])
def test_the_simulator_places_each_element_where_the_calculator_does(key):
    family, wave, name, matrix = key.split()
    size, _, depth = map(int, name.split("_")[2].split("x"))
    width = {"32": 4, "16": 2}.get(name[-2:], 1)
    shape = Shape({"RDNA3": 11, "RDNA4": 12, "CDNA3": 9}[family], int(wave), size, depth, width)
    lanes, elements = result_places(shape) if matrix == "D" else factor_places(shape)
    if matrix == "B":
        lanes, elements = lanes.T, elements.T
    expected, itemsize = recorded(family, wave, name, matrix), 4 if matrix == "D" else width
    for at in np.ndindex(lanes.shape):
        assert expected[lanes[at], elements[at] * itemsize] == at


@pytest.mark.parametrize(
    ("name", "like"),
    [("mfma.f32.16x16x32.f16", "mfma_f32_16x16x32_fp8_fp8"), ("mfma.f32.16x16x4f32",) * 2],
)
def test_cdna4_which_the_calculator_lacks_has_the_layout_of_that_shape_on_cdna3(name, like):
    (core,) = [core for core in tensor_cores("CDNA4", 64) if core.name == name]
    older = recorded("CDNA3", 64, like, "A")
    assert list(ours(core.left, core.factor, 64).values()) == [older[x] for x in sorted(older)]
    assert ours(core.result, core.total, 64) == recorded("CDNA3", 64, like, "D")
