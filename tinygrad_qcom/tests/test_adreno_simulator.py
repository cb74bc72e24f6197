"""The simulator refuses what the hardware would get wrong, so a driver that passes is complete."""

import dataclasses

import numpy as np
import pytest
from adreno_machines import by_hand, compiled, filled, fresh_device, run
from numpy.testing import assert_array_equal
from tinygrad_qcom.compiler.shader import Shader
from tinygrad_qcom.driver import program as programs
from tinygrad_qcom.driver import queue, textures
from tinygrad_qcom.driver.abi import pm4
from tinygrad_qcom.simulator.isa.executor import Executor

from tinycore import DeviceError

STORE = "@store_global_ir3 32x1 {} %buffer {} align_mul=4"
COUNT = STORE.format("%item", "%item")
BARRIER = "@barrier 0x0 execution_scope=SCOPE_WORKGROUP"


def words(count=64):
    return np.zeros(count, np.uint32)


def refused(complaint, program, *arrays, chip="a630"):
    with pytest.raises(DeviceError, match=f"stopped in {program.name}.*{complaint}"):
        run(fresh_device(chip), program, *(arrays or [words()]))


def altered(program, **changes):
    shader = Shader.from_bytes(program.binary)._replace(**changes)
    return dataclasses.replace(program, binary=shader.to_bytes())


@pytest.mark.parametrize("chip", ["a618", "a619", "a630", "a640", "a650", "a660"])
def test_work_items_leave_a_loop_at_different_times_and_meet_again(chip):
    """The steps of the Collatz sequence."""
    lines = """
        %one = const 32 1
        %three = const 32 3
        %size = const 32 100
        %first = imul %group %size
        %place = iadd %first %item
        %start = iadd %place %one
        %n = @decl_reg 32x1 num_components=1 bit_size=32 divergent=1
        %steps = @decl_reg 32x1 num_components=1 bit_size=32 divergent=1
        @store_reg 32x1 %start %n write_mask=1
        @store_reg 32x1 %zero %steps write_mask=1
        loop
        %x = @load_reg 32x1 %n
        %done = ieq %x %one
        if %done
        break
        endif
        %bit = iand %x %one
        %odd = ine %bit %zero
        %tripled = imul %x %three
        %up = iadd %tripled %one
        %down = ushr %x %one
        %next = bcsel %odd %up %down
        @store_reg 32x1 %next %n write_mask=1
        %so_far = @load_reg 32x1 %steps
        %more = iadd %so_far %one
        @store_reg 32x1 %more %steps write_mask=1
        endloop
        %all = @load_reg 32x1 %steps
    """ + STORE.format("%all", "%place")

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    (result,) = run(fresh_device(chip), by_hand(lines, chip, 100, (3,)), words(300))
    assert_array_equal(result, [steps(n) for n in range(1, 301)])


def test_an_unknown_instruction_is_quoted():
    lines = f"%x = fsin %item\n{STORE.format('%x', '%item')}"
    refused(r"`.*sin r\d.*`: unknown instruction", by_hand(lines))


def test_bits_that_are_no_instruction_are_refused():
    program = by_hand(COUNT)
    code = Shader.from_bytes(program.binary).code
    refused("instruction 0.*unknown instruction", altered(program, code=b"\xff" * 8 + code[8:]))
    refused("past the end", altered(program, code=bytes(len(code))))


def test_an_unmapped_address_is_refused():
    lines = f"%far = const 32 4000\n%at = iadd %far %item\n{STORE.format('%item', '%at')}"
    refused(r"stg.*0x\w+ is not mapped", by_hand(lines))


def test_shared_memory_ends_where_its_register_says():
    lines = """
        %shift = const 32 6
        %at = ishl %item %shift
        %x = @load_shared 32x1 %at align_mul=4
    """ + STORE.format("%x", "%item")
    refused("4032 is beyond the 2048 bytes of shared memory", by_hand(lines, shared=64))


def test_a_barrier_that_only_some_reach_is_refused():
    lines = f"%some = ine %item %zero\nif %some\n{BARRIER}\n{COUNT}\nendif"
    refused("only some work items", by_hand(lines, items=256), words(256))


def test_an_endless_shader_is_a_hang(monkeypatch):
    monkeypatch.setattr(Executor, "block_limit", 100)
    lines = f"""
        loop
        %x = @load_global_ir3 32x1 %buffer %item align_mul=4
        %negative = ilt %x %zero
        if %negative
        break
        endif
        {COUNT}
        endloop
    """
    refused("does not end", by_hand(lines))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"full_registers": 1}, "beyond the 1 registers given"),
        ({"immediates": []}, r"c4\.x is read, but was not loaded"),
    ],
)
def test_a_shader_gets_only_the_registers_and_constants_that_were_set_up(changes, complaint):
    lines = """
        %big = const 32 123456
        %x = @load_global_ir3 32x4 %buffer %item align_mul=4
        %y = iadd %x %big
        @store_global_ir3 32x4 %y %buffer %item align_mul=4
    """
    refused(complaint, altered(by_hand(lines), **changes))


def image_product():
    """A kernel that reads and writes images, and buffers that are large enough for it."""
    found = compiled(lambda: (filled(8, 8) @ filled(8, 8) @ filled(8, 8)).realize(), IMAGE=1)
    program = next(x for x in found if len({image.written for image in x.images}) == 2)
    return program, [words(1024) for _ in range(program.buffer_count)]


UNREAD = {*programs._ZEROED[:7], "SP_PERFCTR_SHADER_MASK", "SP_UPDATE_CNTL", "SP_CS_PVT_MEM_BASE"}
UNREAD |= {"TPL1_UNKNOWN_B605", "HLSQ_UNKNOWN_BE00"}


def test_a_launch_is_refused_if_any_register_that_it_depends_on_is_unset(monkeypatch):
    (program, buffers), written = image_product(), []

    def dropping(dropped):
        def write(name, *arguments, **fields):
            written.append(name)
            packet = pm4.write(name, *arguments, **fields)
            # Some packets get their address later, so another register takes it.
            return pm4.write("SP_CS_PVT_MEM_BASE") if name == dropped else packet

        monkeypatch.setattr(programs, "write", write)

    dropping(None)
    run(fresh_device(), program, *buffers)
    names = set(written) - UNREAD
    assert len(names) > 35
    for name in sorted(names):
        dropping(name)
        refused(f"a launch with {name} unset", program, *buffers)


@pytest.mark.parametrize(
    ("module", "name", "value", "complaint"),
    [
        (queue, "_INVALIDATE", b"", "caches that were not invalidated"),
        (queue, "_IDLE", pm4.words(pm4.type4_header(0x8888, 1), 0), "unknown register 0x8888"),
        (queue, "_IDLE", pm4.words(pm4.type7_header(0x38, 0)), "unknown packet 0x38"),
        (queue, "_IDLE", pm4.words(pm4.type7_header(0x26, 0) ^ 1 << 23), "not the header"),
        (textures, "SAMPLER", bytes(16), "sampler that is not nearest with a border"),
        (textures, "ADDRESS_TAG", 0, "not a plain 2D image"),
        (textures, "ADDRESS_TAG", textures.ADDRESS_TAG + 32, "not aligned"),
    ],
)
def test_wrong_packets_and_descriptors_are_refused(module, name, value, complaint, monkeypatch):
    program, buffers = image_product()
    monkeypatch.setattr(module, name, value)
    refused(complaint, program, *buffers)


def test_a_fault_ends_the_context_for_good():
    device, lines = fresh_device(), f"%x = fsin %item\n{STORE.format('%x', '%item')}"
    for program in (by_hand(lines), by_hand(COUNT)):
        with pytest.raises(DeviceError, match="can use it no more"):
            run(device, program, words())
