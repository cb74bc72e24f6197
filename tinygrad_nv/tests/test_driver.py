"""Both interfaces on the simulator: what they do, and what their errors say."""

import gc
import multiprocessing
import re
import struct

import numpy as np
import pytest
from tinygrad_nv.compiler import Code, assemble
from tinygrad_nv.driver.cuda.library import Library
from tinygrad_nv.driver.kernel.client import Client
from tinygrad_nv.simulator.chips import chip_for
from tinygrad_nv.simulator.devices import SimulatedCUDADevice, SimulatedKernelDevice
from tinygrad_nv.simulator.kernel.files import KernelDriver
from tinygrad_nv.simulator.libcuda import Libcuda

from tinycore import Context, Device, Tensor, dtypes
from tinycore.backend import Copy, DeviceError, DeviceSpec, Launch, Program, Region, Slot
from tinygrad_nv import interfaces

ADD = "ld.global.f32 %x, [%data]; add.rn.f32 %x, %x, %amount; st.global.f32 [%data], %x;"


def fresh_device(interface, arch="sm_90", version=None, index=0, **changes):
    """On a machine of its own, which a fault may ruin."""
    chip, spec = chip_for(arch), DeviceSpec("NV", index, interface)
    vars(chip).update(changes)
    if interface == "SIM":
        library = Library(Libcuda(chip, version or 13000))
        return interfaces.open_cuda(spec, library, SimulatedCUDADevice)
    client = Client(KernelDriver(chip, version or "580.126.20"))
    return interfaces.open_kernel(spec, client, SimulatedKernelDevice)


def program_of(device, body, shared_bytes=0, name="handmade", version="7.8"):
    """One thread, with the buffer %data and the float %amount."""
    ptx = f"""
    .version {version}
    .target sm_75
    .address_size 64
    .extern .shared .align 16 .b8 tile[];
    .visible .entry {name}(.param .u64 data, .param .f32 amount) {{
      .reg .b64 %data, %d<4>; .reg .f32 %x, %amount; .reg .b32 %r<4>; .reg .pred %p;
      ld.param.u64 %data, [data];
      ld.param.f32 %amount, [amount];
      {body}
      ret;
    }}"""
    machine_code = isinstance(device, SimulatedKernelDevice)
    code = Code(ptx, assemble(ptx, device.gpu.arch) if machine_code else b"")
    return Program(name, ptx, code.pack(), 1, (dtypes.float32,), (), (), 0, shared_bytes)


def holding(device, value):
    region = Region(device.allocate(4))
    device.copy_in(region, memoryview(struct.pack("f", value)))
    return region


def value_in(device, region):
    data = bytearray(4)
    device.copy_out(memoryview(data), region)
    return struct.unpack("f", data)[0]


def run(device, body, value=1.0, amount=2.0, **settings):
    region = holding(device, value)
    device.launch(device.load(program_of(device, body, **settings)), [region], [amount])
    return value_in(device, region)


def copy_then_add(device):
    """Replays are queued back to back, each with buffers and a scalar of its own."""
    add = Launch(device.load(program_of(device, ADD)), (Slot(0),), (0,))
    replay = device.record([Copy(Slot(0), Slot(1), 4), add, add], {})
    pairs = [(holding(device, 0), holding(device, 10 * n)) for n in range(6)]
    for n, pair in enumerate(pairs):
        replay(pair, [float(n)])
    assert [value_in(device, result) for result, _ in pairs] == [12 * n for n in range(6)]


@pytest.fixture(params=["SIM", "SIM_KERNEL"])
def interface(request):
    if request.param == "SIM_KERNEL":
        request.getfixturevalue("nvidia_tools")
    return request.param


@pytest.fixture
def device(interface):
    return fresh_device(interface)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_every_chip_replays_copies_and_launches(interface, arch):
    device = fresh_device(interface, arch)
    assert f", {arch}, " in device.description
    copy_then_add(device)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_a_kernel_can_have_all_the_shared_memory_of_its_target_and_no_more(interface, arch):
    device = fresh_device(interface, arch)
    most = device.compiler.target.shared_bytes
    body = f"st.shared.f32 [tile+{most - 4}], %amount; bar.sync 0;"
    body += f"ld.shared.f32 %x, [tile+{most - 4}]; st.global.f32 [%data], %x;"
    assert run(device, body, shared_bytes=most) == 2
    with pytest.raises(DeviceError, match="shared memory"):
        run(device, body, shared_bytes=most + 2048)


def test_stacks_of_growing_size_get_local_memory(device):
    for size in (64, 1024, 128):
        body = f""".local .align 4 .b8 stack[{size}];
          mov.u64 %d0, stack; cvt.rzi.u64.f32 %d1, %amount; add.u64 %d0, %d0, %d1;
          st.local.f32 [%d0], %amount; ld.local.f32 %x, [stack+8]; st.global.f32 [%data], %x;"""
        assert run(device, body, amount=8.0) == 8


def test_a_scalar_beyond_float32_is_an_infinity(device):
    assert run(device, ADD, amount=-1e300) == -np.inf


def test_a_dropped_program_lasts_until_it_has_run_and_new_code_takes_its_place(device):
    region = holding(device, 1)
    for instruction in ["add", "mul", "sub", "mul"]:
        device.launch(
            device.load(program_of(device, ADD.replace("add", instruction))), [region], [3.0]
        )
        gc.collect(0)
        if instruction == "mul":
            device.synchronize()
    assert value_in(device, region) == ((1 + 3) * 3 - 3) * 3


def test_a_copy_larger_than_the_staging_memory_arrives_whole(device):
    data = np.arange(5_000_001, dtype=np.uint32)
    region, back = Region(device.allocate(data.nbytes)), np.empty_like(data)
    device.copy_in(region, memoryview(data))
    device.copy_out(memoryview(back), region)
    assert (back == data).all()


@pytest.mark.parametrize("other", [1, 5], ids=["a peer", "no peer"])
def test_a_tensor_moves_between_gpus_behind_queued_work(interface, other):
    x = Tensor([1.0, 2.0], device=f"{interface}+NV::sm_90").realize()
    moved = (x + 1).realize().to(f"{interface}+NV:{other}::sm_90").realize()
    x.assign(x * 0).realize()
    assert (moved * 2).tolist() == [4, 6]


def test_out_of_memory_frees_the_caches_and_leaves_the_device_usable(interface):
    device = fresh_device(interface, memory_bytes=64 << 20)
    device.free(device.allocate(28 << 20), 28 << 20)
    held = device.allocate(40 << 20)
    with pytest.raises(MemoryError, match="41,943,040 bytes"):
        device.allocate(40 << 20)
    with pytest.raises(MemoryError):
        device.allocate(1 << 70)
    assert held.nbytes == 40 << 20
    assert run(device, ADD) == 3


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("mov.u64 %d0, 4096; st.global.f32 [%d0], %amount;", "ILLEGAL_ADDRESS|Xid 31"),
        ("st.global.f32 [%data+1], %amount;", "MISALIGNED_ADDRESS|Xid 13"),
    ],
    ids=["unmapped", "misaligned"],
)
def test_a_fault_names_the_kernel_and_says_what_to_do(device, body, cause):
    with pytest.raises(DeviceError, match=rf"handmade.*({cause}).*restart it.*DEBUG=3"):
        run(device, body)
    with pytest.raises(DeviceError, match="restart it"):
        run(device, ADD)


def test_a_hang_names_the_kernel_and_says_what_to_do(interface):
    device = fresh_device(interface, max_steps=100)
    body = "again: ld.global.f32 %x, [%data]; setp.gt.f32 %p, %x, 0f00000000; @%p bra again;"
    expected = "handmade.*QUEUE_TIMEOUT.*End this process"
    with Context(QUEUE_TIMEOUT=1), pytest.raises(DeviceError, match=expected):
        run(device, body + ADD)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_spawn_and_leaves_the_parent_alone(interface):
    name = f"{interface}+NV::sm_90"
    x = Tensor([1.0, 2.0], device=name).realize()

    def child():
        for use in (x.tolist, lambda: Device[f"{interface}+NV:7::sm_90"]):
            with pytest.raises(DeviceError, match=r"forked.*'spawn'"):
                use()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    assert process.exitcode == 0
    assert (x + 1).tolist() == [2, 3]


def test_a_gpu_that_is_not_there_is_named(interface):
    with pytest.raises(DeviceError, match=r"no GPU 9.* 8"):
        fresh_device(interface, index=9)


def test_cuda_is_another_name_for_nv():
    assert Device.canonicalize("cuda:1") == "NV:1"
    assert Device.canonicalize("SIM+CUDA::sm_75") == "SIM+NV::sm_75"


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("PCI+NV", "no interface PCI: CUDA, KERNEL, SIM, SIM_KERNEL"),
        ("SIM+NV::sm_61", "no sm_61, only sm_75"),
        ("SIM+NV:HIP", "no renderer 'HIP'"),
    ],
)
def test_a_wrong_name_gets_the_right_ones(name, complaint):
    with pytest.raises(DeviceError, match=re.escape(complaint)):
        Device[name]
