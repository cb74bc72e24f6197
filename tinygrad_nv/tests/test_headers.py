"""Our structs and numbers against what tools/record_headers.py found in NVIDIA's headers."""

import ctypes
import json
import re
from pathlib import Path

import pytest
from tinygrad_nv.driver.kernel import methods, numbers, qmd
from tinygrad_nv.driver.kernel.bits import Bits
from tinygrad_nv.driver.kernel.generations import GENERATIONS
from tinygrad_nv.driver.kernel.structs import BRANCHES, Structs

RECORD = json.loads(Path(__file__).with_name("headers.json").read_text())
METHODS = RECORD["methods"]


def releases():
    facts = {}
    for group in RECORD["releases"]:
        facts = {k: v for k, v in (facts | group["changes"]).items() if v is not None}
        for tag in group["tags"]:
            yield tag, facts


def numbers_in(namespace):
    return {
        name: list(value) if isinstance(value, Bits) else value
        for name, value in vars(namespace).items()
        if isinstance(value, int | Bits) and name[0] != "_"
    }


@pytest.mark.parametrize("branch", BRANCHES)
def test_structs_and_numbers_are_those_of_every_release_of_a_supported_branch(branch):
    ours = numbers_in(numbers)
    for struct in vars(Structs(branch)).values():
        ours[struct.__name__] = ctypes.sizeof(struct)
        for member, _ in struct._fields_:
            if member[0] != "_":
                field = getattr(struct, member)
                ours[f"{struct.__name__}.{member}"] = [field.offset, field.size]
    found = {tag: facts for tag, facts in releases() if tag.startswith(f"{branch}.")}
    assert found
    for tag, facts in found.items():
        assert ours == facts, tag


def test_a_misspelt_member_is_an_error():
    with pytest.raises(AttributeError):
        Structs(580).Free(hroot=1)


@pytest.mark.parametrize("chip", GENERATIONS)
def test_each_chip_has_the_classes_of_its_generation_and_of_no_other(chip):
    classes = {getattr(numbers, name) for name in RECORD["chips"][chip]}
    assert [name for name, row in GENERATIONS.items() if set(row[:4]) <= classes] == [chip]


@pytest.mark.parametrize(
    ("kind", "engine"),
    [("channel", methods.Host), ("compute", methods.Compute), ("copy", methods.CopyEngine)],
)
def test_methods_are_those_of_every_class(kind, engine):
    for number in {getattr(row, kind) for row in GENERATIONS.values()}:
        if kind == "channel" and number >= numbers.HOPPER_CHANNEL_GPFIFO_A:
            continue  # their headers are abridged; the next test has what they do define
        ours = numbers_in(engine)
        if number == numbers.TURING_COMPUTE_A:
            ours = {name: value for name, value in ours.items() if "PCAS2" not in name}
        assert ours == {name: METHODS.get(f"NV{number:X}_{name}") for name in ours}


def test_newer_channels_agree_wherever_their_headers_define_a_method():
    ours = numbers_in(methods.Host)
    for prefix in ("NVC86F_", "NVC96F_", "NVCA6F_"):
        theirs = {k.removeprefix(prefix): v for k, v in METHODS.items() if k.startswith(prefix)}
        assert "SEM_EXECUTE" in theirs
        assert theirs == {name: ours[name] for name in theirs}


def qmd_fields(prefix):
    """By today's name: (low, width, stride, shift), with an address's two halves joined."""
    found = {}
    for full, bits in METHODS.items():
        match = re.fullmatch(prefix + r"(\w+?)(_LOWER|_UPPER)?(?:_SHIFTED(\d))?(\(0\))?", full)
        if match and isinstance(bits, list):
            name, half, shift, indexed = match.groups()
            name = name.replace("CTA_RASTER", "GRID").removesuffix("_V")
            name = name.replace("QMD_VERSION", "QMD_MINOR_VERSION")
            high, low = bits
            stride = METHODS[full.replace("(0)", "(1)")][1] - low if indexed else 0
            if half == "_UPPER":
                assert low == found[name].low + found[name].width
                low = found[name].low
            found[name] = qmd.Field(low, high - low + 1, stride, int(shift or 0))
    return found


@pytest.mark.parametrize("chip", GENERATIONS)
def test_qmd_fields_are_those_of_the_compute_class(chip):
    row = GENERATIONS[chip]
    # Turing takes Volta's version 2.2, which only Volta's header has.
    number = 0xC3C0 if chip == "TU102" else row.compute
    prefix = "NV{:X}_QMDV{:02}_{:02}_".format(number, *row.qmd_version)
    layout = qmd.LAYOUTS[row.qmd_version]
    assert layout == qmd_fields(prefix)
    for name, value in numbers_in(qmd).items():
        if name.startswith(tuple(layout)):
            assert METHODS[prefix + name] == value
