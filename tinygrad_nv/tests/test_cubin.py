"""Our reading of cubins, and of constant bank 0, against what ptxas and nvdisasm print."""

import re
import struct

import pytest
from tinygrad_nv.compiler import ARCHITECTURES, assemble, tools
from tinygrad_nv.driver.kernel.cubin import read_cubin
from tinygrad_nv.driver.kernel.generations import GENERATIONS, architecture_of
from tinygrad_nv.simulator.chips import chip_for

from tinycore.backend import DeviceError

pytestmark = pytest.mark.usefixtures("nvidia_tools")

BUSY = """
  .local .align 4 .b8 stack[400];
  .shared .align 4 .b8 tile[520];
  ld.global.u64 %d1, [%d0];
  mov.u64 %d2, stack; add.u64 %d2, %d2, %d1; st.local.u64 [%d2], %d1; ld.local.u32 %r0, [stack+8];
  st.shared.u32 [tile], %r0; bar.sync 2; ld.shared.u32 %r0, [tile+4];
  mov.u64 %d2, table; add.u64 %d2, %d2, %d1; ld.const.u32 %r1, [%d2]; add.u32 %r0, %r0, %r1;
  mov.u64 %d2, variable; add.u64 %d2, %d2, %d1; ld.global.u32 %r1, [%d2]; add.u32 %r0, %r0, %r1;
  st.global.u32 [%d0], %r0;"""


def module(body):
    return f"""
    .version 8.7
    .target sm_75
    .address_size 64
    .const .align 4 .b8 table[8] = {{1, 2, 3, 4, 5, 6, 7, 8}};
    .global .align 4 .b8 variable[8] = {{9, 8, 7, 6, 5, 4, 3, 2}};
    .visible .entry k(.param .u64 data) {{
      .reg .b64 %d<4>; .reg .b32 %r<2>;
      ld.param.u64 %d0, [data];
      {body}
      ret;
    }}"""


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_resources_and_constants_are_those_that_ptxas_reports(arch):
    binary, needs = tools.assemble_with_report(module(BUSY), arch)
    cubin, listing = read_cubin(binary, "k"), tools.machine_code(binary)
    assert (cubin.registers, cubin.stack_bytes) == (needs.registers, needs.stack_bytes)
    assert cubin.stack_bytes >= 400
    assert cubin.barriers == 3
    assert cubin.shared_bytes == 520 + 1024 * (int(arch[3:]) >= 90)
    assert cubin.code_bytes == 16 + int(re.findall(r"/\*([0-9a-f]{4})\*/", listing)[-1], 16)
    assert set(cubin.banks) == {int(x) for x in re.findall(r"c\[0x([1-7])\]", listing)}
    image = cubin.placed(1 << 36)
    assert image[cubin.banks[3][0] :][:8] == bytes(range(1, 9))
    (address,) = struct.unpack_from("<Q", image, cubin.banks[4][0])
    assert image[address - (1 << 36) :][:8] == bytes(range(9, 1, -1))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_machine_code_reads_bank_0_where_we_write_it(arch):
    chip = chip_for(arch)
    head = GENERATIONS[chip.generation].bank_head
    assert architecture_of(chip.sm_version) == arch

    def read_by(body):
        binary = assemble(module(body), arch)
        listing = tools.machine_code(binary).replace("c[0x0][RZ]", "c[0x0][0x0]")
        listing = listing.replace("c[0x0][URZ]", "c[0x0][0x0]")
        assert re.search(rf"R1, (RZ, RZ, )?c\[0x0\]\[{head.stack_top:#x}\]", listing)
        offsets = {int(x, 16) for x in re.findall(r"c\[0x0\]\[(0x\w+)\]", listing)}
        start = read_cubin(binary, "k").parameter_offset
        assert start in offsets
        return {offset for offset in offsets if offset < start}

    always = read_by("st.global.u64 [%d0], %d0;")  # the stack, and a descriptor that stays 0
    body = """.local .b8 stack[8]; .shared .b8 tile[8];
      mov.u32 %r0, %ntid.x; st.global.u32 [%d0], %r0;
      mov.u32 %r0, %nctaid.z; st.global.u32 [%d0+4], %r0;
      cvta.local.u64 %d1, stack; st.global.u64 [%d0+8], %d1;
      cvta.shared.u64 %d1, tile; st.global.u64 [%d0+16], %d1;"""
    expected = {head.block, head.grid + 8, head.local_window, head.shared_window} - {None}
    halves = {x + 4 for x in (head.local_window, head.shared_window) if x}
    assert read_by(body) - always - halves == expected


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:200], lambda x: b"ELF!" + x[4:]])
def test_a_damaged_cubin_is_an_error(damage):
    with pytest.raises(DeviceError, match="cannot load the cubin of k"):
        read_cubin(damage(assemble(module(""), "sm_80")), "k")
