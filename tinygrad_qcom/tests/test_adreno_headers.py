"""Declarations against KGSL's header, Mesa's XML, the wheel's DWARF and OpenCL's header."""

import ctypes
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tinymesa
from adreno_machines import by_hand, fresh_device
from tinygrad_qcom.compiler import mesa, opencl
from tinygrad_qcom.compiler.chips import CHIPS, TUNING_REGISTERS
from tinygrad_qcom.driver import textures
from tinygrad_qcom.driver.abi import kgsl, pm4, registers

from tinycore.backend import Allocation

FACTS = json.loads(Path(__file__).with_name("adreno_headers.json").read_text())


def test_ioctls_structs_and_constants_are_those_of_kgsl():
    ours = {name: value for name, value in vars(kgsl).items() if name.startswith("KGSL_")}
    ours |= {f"IOCTL_KGSL_{request.name}": request for request in kgsl.Ioctl}
    for name, struct in kgsl.STRUCTS.items():
        ours[f"sizeof(struct {name})"] = ctypes.sizeof(struct)
        for field, _ in struct._fields_:
            ours[f"offsetof(struct {name}, {field})"] = getattr(struct, field).offset
            ours[f"sizeof(((struct {name} *)0)->{field})"] = getattr(struct, field).size
    assert ours == FACTS["kgsl"]


def assert_fields(ours, theirs):
    assert {name: [*bits, 0][:3] for name, bits in ours.items()} == {x: theirs[x] for x in ours}


def test_registers_and_their_fields_are_those_of_the_xml():
    for name, (offset, fields, words) in registers.REGISTERS.items():
        theirs = FACTS["registers"][name]
        assert (offset, words) == (theirs["offset"], theirs["words"]), name
        assert_fields(fields, theirs["fields"])
    for name, fields in registers.WORDS.items():
        assert_fields(fields, FACTS["words"][name])
    assert registers.ENUMS | {f"CP_{x.name}": x for x in pm4.Opcode} == FACTS["enums"]
    assert 4 * FACTS["positions"]["A6XX_TEX_CONST"]["BASE_LO"] == textures.ADDRESS_OFFSET


def test_packet_headers_are_those_that_mesa_makes():
    for call, header in FACTS["headers"].items():
        kind, *arguments = map(int, re.findall(r"\d+", call)[1:])
        assert {4: pm4.type4_header, 7: pm4.type7_header}[kind](*arguments) == header


def test_packets_hold_each_value_in_the_word_that_the_xml_gives():
    device = fresh_device()
    queue, signal, spare = device.new_queue("compute"), device.new_signal(), bytearray(4096)
    queue.reserve = lambda nbytes, _: Allocation(0x7_0000_0040, nbytes, memoryview(spare)[:nbytes])
    (
        queue.wait(signal, 11),
        queue.signal(signal, 12),
        queue.mark(signal, 13),
        queue.timestamp(signal),
    )
    program = by_hand("@store_global_ir3 32x1 %item %buffer %item align_mul=4", grid=(3, 4, 5))
    queue.launch(device.load(program), [0])
    queue.bind(), queue.call(queue)
    words, found = np.frombuffer(b"".join(queue._packets), np.uint32).tolist(), {}
    while words:
        header, length = words[0], words[0] & 0x7F
        if header >> 28 == 7:
            found[f"CP_{pm4.Opcode(header >> 16 & 0x7F).name}"] = words[1 : 1 + length]
        words = words[1 + length :]
    high, low = divmod(signal.address, 1 << 32)
    for name, expected in {
        "CP_WAIT_MEM_GTE": {"POLL_ADDR_LO": low, "POLL_ADDR_HI": high, "REF": 11},
        "CP_EVENT_WRITE": {"ADDR_0_LO": low, "ADDR_0_HI": high, "3": 12},
        "CP_MEM_WRITE": {"ADDR_LO": low, "ADDR_HI": high},
        "CP_REG_TO_MEM": {"DEST": low, "DEST_HI": high},
        "CP_EXEC_CS": {"NGROUPS_X": 3, "NGROUPS_Y": 4, "NGROUPS_Z": 5},
        "CP_LOAD_STATE6_FRAG": {"EXT_SRC_ADDR": 0x40, "EXT_SRC_ADDR_HI": 7},
        "CP_INDIRECT_BUFFER": {"IB_BASE": 0x40, "IB_SIZE": len(b"".join(queue._packets[:-1])) // 4},
    }.items():
        positions = FACTS["positions"][name.removesuffix("_FRAG")]
        assert {field: found[name][positions[field]] for field in expected} == expected, name


def test_a_field_refuses_a_value_that_does_not_fit():
    for value in (1024, 6, -4):
        with pytest.raises(ValueError, match="CONSTLEN"):
            registers.pack("SP_CS_CONST_CONFIG", CONSTLEN=value)


CHIP_MEMBERS = [
    "num_sp_cores",
    "fibers_per_sp",
    "a6xx.reg_size_vec4",
    "a6xx.instr_cache_size",
    "a6xx.has_lpac",
    *(f"a6xx.magic.{name}" for name in TUNING_REGISTERS),
]


def offset_of(name):
    return "(long)&((struct {} *)0)->{}".format(*name.split(".", 1))


def test_mesas_structs_and_chips_are_as_the_wheel_describes_them(needs):
    needs(shutil.which("gdb"), "Debian's gdb")
    ours = {offset_of(name): offset for name, (offset, _) in mesa.MEMBERS.items()}
    ours |= {f"sizeof(struct {name})": size for name, size in mesa.SIZES.items()}
    ours |= {f"sizeof({x}) / sizeof({x}[0])": length for x, length in mesa.TABLES.items()}
    ours |= {f"(long){name}": value for name, value in mesa.ENUMS.items()}
    asked = [*ours, *(offset_of(f"fd_dev_info.{name}") for name in CHIP_MEMBERS)]
    commands = [word for x in asked for word in ("-ex", f"print/d {x}")]
    printed = subprocess.check_output(["gdb", "-nx", "-batch", tinymesa.libtinymesa, *commands])
    values = list(map(int, re.findall(rb"^\$\d+ = (\d+)$", printed, re.MULTILINE)))
    assert len(values) == len(asked) and dict(zip(ours, values)) == ours
    kinds = [ctypes.c_bool if "has_" in name else ctypes.c_uint32 for name in CHIP_MEMBERS]
    for chip in CHIPS.values():
        info = mesa.library().fd_dev_info_raw(mesa.new_struct("fd_dev_id", {"gpu_id": chip.number}))
        theirs = [x.from_address(info + at).value for x, at in zip(kinds, values[len(ours) :])]
        shape = chip.cores, chip.fibers, chip.registers, chip.cached_code, chip.second_pipe
        assert theirs == [*shape, *chip.tuning], chip.name


def test_opencls_constants_struct_and_functions_are_those_of_its_header(needs):
    header = Path("/usr/include/CL/cl.h")
    needs(header.exists() and shutil.which("gcc"), "Debian's opencl-c-headers and gcc")
    described = opencl.ImageDescription
    claims = [f"{name} == {value}" for name, value in opencl.CONSTANTS.items()]
    claims += [f"sizeof(cl_image_desc) == {ctypes.sizeof(described)}"]
    claims += [
        f"offsetof(cl_image_desc, {name}) == {getattr(described, name).offset}"
        for name, _ in described._fields_
    ]
    for name, kinds in opencl.FUNCTIONS.items():
        declared = re.search(rf"^cl{name}\((.*?)\) CL_", header.read_text(), re.M | re.S)[1]
        types = re.sub(r"void \(CL_CALLBACK.*?\).*?\)", "void *x", declared, flags=re.S).split(",")
        for kind, text in zip(kinds + "p" * name.startswith("Create"), types, strict=True):
            size = 4 if kind == "u" else 8
            claims.append(f"sizeof({re.sub(r'[a-z_]+$', '', text.strip())}) == {size}")
    source = "#include <stddef.h>\n#include <CL/cl.h>\n"
    source += "".join(f'_Static_assert({claim}, "");\n' for claim in claims)
    command = ["gcc", "-DCL_TARGET_OPENCL_VERSION=200", "-fsyntax-only", "-xc", "-"]
    subprocess.run(command, input=source.encode(), check=True)
