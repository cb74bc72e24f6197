"""Thread traces. The simulator's hold only markers and launches, and not the hardware's tokens."""

import ctypes
import subprocess

import pytest
from machines import WORDS, chain, get, load, open_gpus, put
from numpy.testing import assert_array_equal
from tinygrad_amd.simulator.linux import SimulatedLinux
from tinygrad_amd.simulator.traces import LAUNCH, MARKER, RECORD
from tinygrad_amd.sqtt import rgp
from tinygrad_amd.sqtt.packets import TracePackets

from tinycore.backend import DeviceError

ENGINES = {"gfx1100": 6, "gfx1201": 4, "gfx942": 32}


@pytest.fixture(autouse=True)
def folder(llvm, tmp_path, monkeypatch):
    for name, value in {"SQTT": 1, "SQTT_MB": 1, "SQTT_FOLDER": tmp_path / "my traces"}.items():
        monkeypatch.setenv(name, str(value))
    return tmp_path / "my traces"


def trace_two_kernels(arch, runs=1):
    (gpu,) = open_gpus(arch)
    kernels, regions = [load(gpu, "first"), load(gpu, "second")], [put(gpu), put(gpu)]
    replay = gpu.record(chain(*kernels), {})
    for _ in range(runs):
        replay(regions, [0])
    assert_array_equal(get(gpu, regions[1]), 9 * WORDS)
    return kernels


def chunks(file):
    at = rgp.FileHeader.from_buffer_copy(file).chunk_offset
    while at < len(file):
        header = rgp.ChunkHeader.from_buffer_copy(file, at)
        yield rgp.Chunk(header.chunk_id & 255), at
        at += header.size_in_bytes
    assert at == len(file)


@pytest.mark.parametrize("arch", ENGINES)
def test_each_shader_engine_has_a_trace_with_the_kernels_between_markers(arch, folder):
    kernels = trace_two_kernels(arch, runs=3)
    assert sorted(x.name for x in folder.iterdir()) == [f"000{n}-first" for n in (1, 2, 3)]
    raw = [(folder / f"0003-first/se{n}.sqtt").read_bytes() for n in range(ENGINES[arch])]
    assert len(list(folder.glob("0003-first/*.sqtt"))) == len(raw) and len(set(raw)) == 1
    records = list(RECORD.iter_unpack(raw[0]))
    assert [kind for kind, _ in records] == [MARKER] * 4 + ([MARKER] * 9 + [LAUNCH]) * 2 + [
        MARKER
    ] * 3
    assert [value for kind, value in records if kind == LAUNCH] == [x.entry for x in kernels]
    assert [value for _, value in records[10:13]] == [2, 1, 1]  # the grid

    file = (folder / "0003-first/capture.rgp").read_bytes()
    data = [rgp.Data.from_buffer_copy(file, at) for x, at in chunks(file) if x.name == "SQTT_DATA"]
    assert file[:4] == b"B00P" and [file[x.offset : x.offset + x.size] for x in data] == raw
    places = dict(chunks(file))
    card = rgp.Card.from_buffer_copy(file, places[rgp.Chunk.ASIC_INFO])
    assert (card.gpu_name.decode(), card.shader_engines) == (arch, ENGINES[arch])
    name = rgp.Name.from_buffer_copy(
        file, places[rgp.Chunk.PSO_CORRELATION] + ctypes.sizeof(rgp.Names)
    )
    assert name.api_level_obj_name == b"first"
    assert name.api_pso_hash == records[5][1] | records[6][1] << 32


def test_llvm_reads_the_pipelines_of_a_capture(folder, llvm):
    trace_two_kernels("gfx1201")
    file = (folder / "0001-first/capture.rgp").read_bytes()
    at = dict(chunks(file))[rgp.Chunk.CODE_OBJECT_DATABASE] + ctypes.sizeof(rgp.CodeObjects)
    (path := folder / "first.o").write_bytes(
        file[at + 4 :][: int.from_bytes(file[at : at + 4], "little")]
    )
    read = subprocess.run([llvm["llvm-readelf"], "-a", path], capture_output=True, text=True)
    assert not read.stderr
    assert all(
        x in read.stdout for x in ("PAL", "gfx1201", "amdpal.pipelines", ".wavefront_size: 32")
    )
    listing = subprocess.check_output([llvm["llvm-objdump"], "-d", path], text=True)
    assert all(x in listing for x in ("<_amdgpu_cs_main>", "global_store_b32", "s_endpgm"))


def test_captures_stop_at_the_limit_and_keep_those_of_an_earlier_run(folder, monkeypatch, capsys):
    monkeypatch.setenv("SQTT_CAPTURES", "2")
    for _ in range(2):
        trace_two_kernels("gfx1100", runs=5)
    assert sorted(x.name for x in folder.iterdir()) == [f"000{n}-first" for n in (1, 2, 3, 4)]
    assert capsys.readouterr().err.count("SQTT_CAPTURES allows more") == 2


def test_a_full_buffer_is_reported(monkeypatch, capsys):
    kernel = TracePackets.kernel
    monkeypatch.setattr(TracePackets, "kernel", lambda *arguments: kernel(*arguments) * 1850)
    trace_two_kernels("gfx1201")
    assert "raise SQTT_MB" in capsys.readouterr().err


def test_a_card_that_saves_power_is_not_traced():
    linux = SimulatedLinux("gfx1100", 1)
    linux.files["/sys/class/drm/renderD128/device/power_dpm_force_performance_level"] = "auto\n"
    with pytest.raises(DeviceError, match="echo profile_standard"):
        open_gpus("gfx1100", linux=linux)


@pytest.mark.parametrize(("name", "value"), [("SQTT_MB", "lots"), ("SQTT_FOLDER", __file__)])
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(DeviceError, match=name):
        open_gpus("gfx1100")
