"""The KGSL driver, on the simulator."""

import errno
import gc
import mmap
import os

import numpy as np
import pytest
from adreno_machines import by_hand, compiled, filled, fresh_device, run
from numpy.testing import assert_allclose, assert_array_equal
from tinygrad_qcom.backend import QCOMBackend
from tinygrad_qcom.compiler.chips import CHIPS
from tinygrad_qcom.compiler.shader import Shader
from tinygrad_qcom.driver import linux, queue
from tinygrad_qcom.driver.context import Context as KGSLContext
from tinygrad_qcom.driver.program import AdrenoProgram
from tinygrad_qcom.simulator.linux import SimulatedLinux

from tinycore import Context, Device, DeviceError, Tensor, TinyJit, dtypes
from tinycore.backend import Copy, DeviceSpec, Launch, Region, Slot
from tinygrad_qcom import from_dma_buf

NAME = "SIM+QCOM::a630"


@pytest.fixture
def gpu():
    with Context(DEV=NAME):
        yield Device[NAME]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def aligned(*shape, skew=0):
    memory = mmap.mmap(-1, 4 * int(np.prod(shape)) + 4096)
    return np.ndarray(shape, np.float32, memory, skew)


def over(array):
    return Tensor.from_blob(array.ctypes.data, array.shape, dtype=dtypes.float32)


# Opening.


def test_no_device_node_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr(linux, "NODE", str(tmp_path / "kgsl-3d0"))
    for attempt in (QCOMBackend().probe, lambda: QCOMBackend().open(DeviceSpec("QCOM"))):
        with pytest.raises(DeviceError, match=r"there is no .*kgsl-3d0.*container.*SIM\+QCOM"):
            attempt()


def test_a_node_that_is_not_kgsl_is_named(monkeypatch, tmp_path):
    (node := tmp_path / "kgsl-3d0").touch()
    monkeypatch.setattr(linux, "NODE", str(node))
    with pytest.raises(DeviceError, match="does not say which GPU"):
        QCOMBackend().probe()


def test_no_permission_says_which_group_to_join():
    class Locked(SimulatedLinux):
        def open(self, path):
            raise PermissionError(errno.EACCES, "Permission denied")

    with pytest.raises(DeviceError, match=r"no permission to open /dev/kgsl-3d0.*usermod"):
        QCOMBackend(Locked(CHIPS["a630"])).probe()


@pytest.mark.parametrize(("chip_id", "named"), [(0x05040001, "a540"), (0x43050A01, "0x43050a01")])
def test_an_unknown_chip_is_named_beside_the_known(chip_id, named):
    system = SimulatedLinux(CHIPS["a630"])
    system.chip_id = chip_id
    with pytest.raises(DeviceError, match=rf"{named}'; it knows .*a630.*use DEV=CL"):
        QCOMBackend(system).probe()


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [("QCOM::a630", "another chip.*a650"), ("QCOM:1", "one GPU"), ("USB+QCOM", "interfaces are")],
)
def test_the_chip_comes_from_the_kernel_and_a_wrong_name_is_refused(spec, complaint):
    backend = QCOMBackend(SimulatedLinux(CHIPS["a650"]))
    assert backend.probe() == ["Adreno 650"]
    assert backend.open(DeviceSpec("QCOM")).compiler.target.arch == "a650"
    with pytest.raises(DeviceError, match=complaint):
        backend.open(DeviceSpec.parse(spec))


def test_the_real_mapping_call_shares_a_file_and_holds_no_descriptor(tmp_path):
    (path := tmp_path / "pages").write_bytes(bytes(2 * mmap.PAGESIZE))
    with path.open("r+b") as file:
        before = len(os.listdir("/proc/self/fd"))
        view = linux.Linux().map(file.fileno(), mmap.PAGESIZE, mmap.PAGESIZE)
        assert len(os.listdir("/proc/self/fd")) == before
    view[:2] = b"ok"
    assert path.read_bytes()[mmap.PAGESIZE :][:2] == b"ok"


# Queues.


def test_every_submission_asks_for_the_highest_clock(gpu):
    assert (Tensor([1.0]) + 1).item() == 2
    assert gpu.context.system.submissions_at_full_power == gpu.context.system.submissions > 0


def test_an_interrupted_ioctl_is_made_again():
    class Interrupted(SimulatedLinux):
        calls = 0

        def ioctl(self, file, request, argument):
            self.calls += 1
            if self.calls > 1 and self.calls % 2:
                raise InterruptedError(errno.EINTR, "Interrupted system call")
            super().ioctl(file, request, argument)

    assert KGSLContext(Interrupted(CHIPS["a630"])).allocate(5).nbytes == 5


@pytest.mark.parametrize("images", [0, 1])
def test_a_replay_is_one_submission_of_a_patched_queue(gpu, images, monkeypatch):
    weights = [normal(8, 8, seed=seed) for seed in range(2)]
    a, b = (Tensor(x).realize() for x in weights)
    step, held = TinyJit(lambda x: (x @ a).relu().contiguous() @ b), []
    with Context(IMAGE=images):
        for seed in range(9):
            if seed == 6:
                monkeypatch.setattr(AdrenoProgram, "launch_packets", None)
            x = Tensor(data := normal(16, 8, seed=seed)).realize()
            before = gpu.context.system.submissions
            held += [x, step(x)]  # so that each run has new addresses
            assert seed < 6 or gpu.context.system.submissions == before + 1
            expected = np.maximum(data @ weights[0], 0) @ weights[1]
            assert_allclose(held[-1].numpy(), expected, atol=1e-4)


def test_commands_longer_than_a_buffer_are_cut(gpu, monkeypatch):
    monkeypatch.setattr(queue, "LONGEST_BUFFER", 160)

    @TinyJit
    def step(x):
        for _ in range(4):
            x = (x - x.max()).contiguous()
        return x

    for n in range(5):
        assert step(Tensor([1.0, n, 9])).tolist() == [-8, n - 9, 0]


def test_spilled_registers_get_private_memory():
    lines = ["%step = const 32 64", "%at0 = mov %item"]
    for i in range(260):  # each store may change what was loaded, so all values stay live
        lines += [f"%x{i} = @load_global_ir3 32x1 %buffer %at{i} align_mul=4"]
        lines += [f"%at{i + 1} = iadd %at{i} %step"]
    lines += [f"@store_global_ir3 32x1 %x{259 - i} %buffer %at{i} align_mul=4" for i in range(260)]
    program, x = by_hand("\n".join(lines)), normal(260, 64)
    assert Shader.from_bytes(program.binary).private_bytes
    device = fresh_device()
    assert device.compiler.spilled_bytes(program)
    assert_array_equal(run(device, program, x)[0], x[::-1])


def test_memory_goes_back_to_the_kernel_when_it_runs_short():
    device = fresh_device()
    device.context.system.memory_bytes = 8 << 20
    for nbytes in range(3 << 20, 7 << 20, 1 << 20):
        device.free(device.allocate(nbytes), nbytes)
    with pytest.raises(MemoryError):
        device.allocate(9 << 20)


# Memory of others.


@pytest.mark.parametrize("skew", [0, 4, 4092])
def test_a_host_pointer_is_used_in_place_in_both_directions(gpu, skew):
    tensor = over(array := aligned(300, skew=skew))
    step = TinyJit(lambda: tensor.assign((tensor - tensor.min()).contiguous() * 2).realize())
    for seed in range(5):
        array[:] = data = normal(300, seed=seed)
        step()
        assert_array_equal(array, (data - data.min()) * 2)


def test_without_cache_maintenance_the_gpu_would_miss_the_hosts_writes(gpu, monkeypatch):
    tensor = over(array := aligned(8))
    array[:] = 1
    assert tensor.sum().item() == 8
    monkeypatch.setattr(KGSLContext, "flush_host_cache", lambda *_: None)
    array[:] = 2
    assert tensor.sum().item() == 8


def test_a_dma_buf_becomes_a_tensor_that_follows_the_camera(gpu):
    gc.collect(), gpu.synchronize()
    file = os.memfd_create("camera")
    os.ftruncate(file, 3 * 4096)
    camera = np.ndarray((40, 100), np.uint8, mmap.mmap(file, 0), 4160)
    frame = from_dma_buf(file, (40, 100), offset=4160)
    os.close(file)
    step = TinyJit(lambda x: (x.float() - x.float().mean()).max(1))
    for seed in range(5):
        camera[:] = np.random.default_rng(seed).integers(0, 256, camera.shape)
        assert_allclose(step(frame).numpy(), (camera - camera.mean()).max(1), rtol=1e-5)
    assert_array_equal(frame.numpy(), camera)

    def imports():
        return sum(x.host is not None for x in gpu.context.system.objects.values())

    before = imports()
    del frame, step
    gc.collect(), gpu.synchronize()
    assert imports() == before - 1


def test_a_bad_dma_buf_is_explained(gpu):
    file = os.memfd_create("camera")
    os.ftruncate(file, 4096)
    with pytest.raises(ValueError, match=r"from byte 8 on does not fit in the dma-buf's 4096"):
        from_dma_buf(file, (1024,), dtype=dtypes.float32, offset=8)
    with pytest.raises(DeviceError, match="PYTHON cannot take a dma-buf"):
        from_dma_buf(file, (8,), device="PYTHON")
    os.close(file)
    with pytest.raises(DeviceError, match=f"descriptor {file} is not a writable dma-buf"):
        from_dma_buf(file, (8,))


@pytest.mark.parametrize("skew", [0, 16])
def test_host_memory_at_any_address_can_be_the_operand_of_an_image_product(gpu, skew):
    array, weight = aligned(16, 16, skew=skew), normal(16, 16)
    array[:] = normal(16, 16, seed=1)
    with Context(IMAGE=1):
        assert_allclose((over(array) @ Tensor(weight)).numpy(), array @ weight, atol=1e-4)


def test_an_image_that_is_not_aligned_is_refused_before_it_can_fault():
    program = next(
        x for x in compiled(lambda: (filled(8, 8) @ filled(8, 8)).realize(), IMAGE=1) if x.images
    )
    device = fresh_device()
    loaded, regions = (
        device.load(program),
        [Region(device.allocate(4096), 16)] * program.buffer_count,
    )
    replay = device.record([Launch(loaded, tuple(map(Slot, range(len(regions)))), ())], {})
    for attempt in (lambda: device.launch(loaded, regions, []), lambda: replay(regions, [])):
        with pytest.raises(DeviceError, match="does not start at a multiple of 64 bytes"):
            attempt()


def test_a_copy_in_a_replay_sees_what_a_kernel_wrote_to_host_memory():
    device, array = fresh_device(), aligned(64).view(np.uint32)
    loaded = device.load(by_hand("@store_global_ir3 32x1 %item %buffer %item align_mul=4"))
    regions = [Region(device.map(array.data)), Region(device.allocate(256))]
    device.record([Launch(loaded, (Slot(0),), ()), Copy(Slot(1), Slot(0), 256)], {})(regions, [])
    device.copy_out((result := np.empty_like(array)).data, regions[1])
    assert_array_equal(result, np.arange(64))


def test_a_pointer_to_nothing_is_an_error(gpu):
    with pytest.raises(DeviceError, match=r"Bad address.*0x1000 must be ordinary"):
        Tensor.from_blob(4096, (4,))
