"""`HIP+AMD` on a stand-in for libamdhip64, which runs ROCm's code objects on the simulator."""

import ctypes
import gc
import itertools
import os
import subprocess
import sys
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tinygrad_amd.compiler.code_object import read_code_object
from tinygrad_amd.driver import hip
from tinygrad_amd.driver.commands import words_of
from tinygrad_amd.simulator.isa import AddressSpace, Dispatch, Executor, MemoryFault

from tinycore import Context, Device, GlobalCounters, Tensor, TinyJit, Variable
from tinycore.backend import DeviceError, Region


@pytest.fixture(scope="module")
def library(c_header, llvm, rocm, tmp_path_factory):
    c_header("hip/hip_runtime_api.h", "libamdhip64-dev")
    path = tmp_path_factory.mktemp("hip") / "fake.so"
    source = Path(__file__).with_name("fake_hip.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", path], check=True)
    library, space, places = ctypes.CDLL(path), AddressSpace(), itertools.count(1 << 24, 1 << 20)

    @CFUNCTYPE(c_void_p, c_size_t)
    def allocate(nbytes):
        if nbytes < 1 << 20:
            memory = np.zeros(nbytes + 256, np.uint8)
            memory = memory[-memory.ctypes.data % 256 :][:nbytes]
            space.map(memory.ctypes.data, memory)
            return memory.ctypes.data

    @CFUNCTYPE(c_int, c_void_p, POINTER(c_uint), c_void_p, c_size_t)
    def launch(image, sizes, arguments, nbytes):
        table, count = (c_size_t.from_address(image + 40), ctypes.c_uint16.from_address(image + 60))
        code = read_code_object(ctypes.string_at(image, table.value + 64 * count.value))
        space.map(base := next(places), code.image)
        space.map(block := next(places), ctypes.string_at(arguments, nbytes) + bytes(64))
        descriptor = code.descriptor
        resources = descriptor.rsrc1, descriptor.rsrc2, descriptor.rsrc3
        shape = tuple(sizes[:3]), tuple(sizes[3:6]), descriptor.wave
        rest = words_of(block), descriptor.group_segment_bytes
        try:
            Executor("gfx942", space).run(
                Dispatch(base + code.entry_offset, *shape, *resources, *rest)
            )
        except MemoryFault:
            return 1
        return 0

    for name, callback in {"fake_allocate": allocate, "fake_launch": launch}.items():
        c_void_p.in_dll(library, name).value = ctypes.cast(callback, c_void_p).value
    with pytest.MonkeyPatch.context() as patch, Context(DEV="HIP+AMD:1"):
        runtime = hip.Runtime(library)
        patch.setattr(hip, "runtime", lambda: runtime)
        yield library


X = np.arange(8 * 16, dtype=np.float32).reshape(8, 16)


def test_tensors_run_with_the_chip_that_rocm_reports(library):
    assert Device.default.compiler.chip.name == "gfx942"
    step = TinyJit(lambda x, n: (x[:, :n].sum(1) * 0.5).realize())
    for n in (3, 16, 7, 1):
        assert_allclose(step(Tensor(X), Variable("n", 1, 16).bind(n)).numpy(), X[:, :n].sum(1) / 2)
    GlobalCounters.reset()
    with Context(DEBUG=2):
        step(Tensor(X), Variable("n", 1, 16).bind(2))
    assert GlobalCounters.time_sum_s == pytest.approx(2e-3 * GlobalCounters.kernel_count)


def test_out_of_memory_frees_the_cache_and_leaves_the_gpu_usable(library):
    device, live = Device.default, c_int.in_dll(library, "fake_allocations")
    gc.collect()
    device.free(device.allocate(1000), 1000)
    before = live.value
    with pytest.raises(MemoryError):
        device.allocate(1 << 30)
    assert live.value < before
    region = Region(device.allocate(8))
    device.copy_in(region, memoryview(b"abcd"))
    device.copy(Region(region.handle, 4), region, 4)
    device.copy_out(memoryview(result := bytearray(8)), region)
    assert result == b"abcdabcd"


def test_a_fault_names_the_last_kernel(library, monkeypatch):
    x = Tensor(X).realize()
    launch = hip.HIPDevice.launch
    monkeypatch.setattr(
        hip.HIPDevice,
        "launch",
        lambda self, loaded, buffers, scalars: launch(
            self, loaded, [Region(64)] * len(buffers), scalars
        ),
    )
    with pytest.raises(DeviceError, match=r"hipMemcpyDtoH failed .*, in \w+ or before it"):
        (x + 1).numpy()


def test_rocms_own_library_has_each_function_and_says_when_it_has_no_gpu(rocm):
    # A process of its own, since ROCm may need a newer libstdc++ than this one has loaded.
    environment = {**os.environ, "LD_LIBRARY_PATH": str(Path(rocm["hiprtc"]._name).parent)}
    script = "from tinygrad_amd.driver.hip import runtime; print(runtime().architectures())"
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert "gfx" in done.stdout or "hipErrorNoDevice; see `rocminfo`" in done.stderr, done.stderr
