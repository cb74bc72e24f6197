"""The renderers and compilers, against LLVM's tools and on the simulator."""

import itertools
import re
import subprocess

import numpy as np
import pytest
from llvmlite import binding
from networks import filled, gpt2, resnet50
from numpy.testing import assert_array_equal
from tinygrad_amd.compiler.chips import CHIPS
from tinygrad_amd.compiler.code_object import read_code_object
from tinygrad_amd.compiler.compiler import compiler_for
from tinygrad_amd.compiler.rocm import compile_hip
from tinygrad_amd.compiler.tools import disassemble_object
from tinygrad_amd.simulator.isa import SIMULATED
from tinygrad_amd.simulator.isa.code import Code

from tinycore import Context, Tensor, dtypes
from tinycore.backend import DeviceError, load_elf
from tinycore.runtime import selection
from tinycore.testing import conformance_test

WAVE64 = ["gfx1100-wave64", "gfx1201-wave64"]
# The sections in the order in which the loader lays them out.
SCRIPT = "SECTIONS { .text 0 : { *(.text) } .rodata : { *(.rodata*) } .note : { *(.note) } }"
pytestmark = pytest.mark.usefixtures("llvm")


def slow_but(cases, *quick):
    return [pytest.param(*x, marks=[] if x in quick else pytest.mark.slow) for x in cases]


@pytest.fixture
def compiled(monkeypatch):
    """Runs work with no device, and gives the programs that it launches."""

    def run(arch, work, renderer=""):
        programs = {}
        with Context(DEV=f"NULL+AMD:{renderer}:{arch}"):
            device = selection.Device.default
            monkeypatch.setattr(device, "launch", lambda program, *_: programs.update({program: 1}))
            work()
        return list(programs)

    return run


def matmul(size, dtype="float16"):
    return lambda: (filled(size, size, dtype=dtype) @ filled(size, size, dtype=dtype)).realize()


def decode_every_block(code):
    """Raises if the simulator lacks an instruction."""
    seen, waiting = set(), {0}
    while waiting:
        seen.add(offset := waiting.pop())
        block = code.block_at(offset)
        waiting |= {block.following, block.target} - seen - {None}


def check_with_llvm(program, llvm, folder):
    def tool(name, *arguments):
        done = subprocess.run([llvm[name], *arguments], cwd=folder, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    (folder / "k.o").write_bytes(program.binary)
    (folder / "script").write_text(SCRIPT)
    code, facts = read_code_object(program.binary), tool("llvm-readelf", "--all", "k.o")
    assert re.findall(r"R_AMDGPU_\w+", facts) == ["R_AMDGPU_REL64"]
    assert code.name == program.name and code.entry_offset % 256 == 0
    for field, value in [
        ("group_segment_fixed_size", code.descriptor.group_segment_bytes),
        ("private_segment_fixed_size", code.descriptor.private_segment_bytes),
        ("kernarg_segment_size", code.descriptor.kernarg_bytes),
        ("wavefront_size", code.descriptor.wave),
    ]:
        assert re.search(rf"\.{field}: +{value}\n", facts)
    assert "hidden_" not in facts and code.descriptor.group_segment_bytes <= program.shared_bytes
    listing = tool("llvm-objdump", "-d", f"--mattr=+wavefrontsize{code.descriptor.wave}", "k.o")
    assert "s_endpgm" in listing and not re.search(r"\.long|<unknown>|Invalid", listing)
    tool("ld.lld", "-T", "script", "-e", "0", "--oformat=binary", "-o", "image", "k.o")
    assert (folder / "image").read_bytes() == code.image


@pytest.mark.parametrize(
    ("network", "dtype", "arch"),
    slow_but(
        itertools.product((gpt2, resnet50), ("float32", "float16"), CHIPS),
        (gpt2, "float16", "gfx1151"),
    ),
)
def test_llvms_tools_accept_every_kernel_of_a_network(
    compiled, llvm, tmp_path, network, dtype, arch
):
    programs = compiled(arch, lambda: network(dtype))
    assert sum(program.name.startswith("reduce") for program in programs) > 10
    for program in programs:
        check_with_llvm(program, llvm, tmp_path)
        code = read_code_object(program.binary)
        assert code.descriptor.private_segment_bytes == 0, f"{program.name} spills"
        if arch in SIMULATED:
            text = code.image[: code.descriptor_offset]
            decode_every_block(Code(text, CHIPS[arch], code.descriptor.wave, (256, 256)))


@pytest.mark.parametrize("arch", [*CHIPS, *WAVE64])
def test_a_large_matmul_has_wide_loads_and_no_spills(compiled, llvm, tmp_path, arch):
    program = compiled(arch, matmul(4096))[-1]
    check_with_llvm(program, llvm, tmp_path)
    assembly = compiler_for(arch).disassemble(program)
    assert set(re.findall(r"(?:global|buffer)_load_(\w+)", assembly)) in ({"b128"}, {"dwordx4"})
    assert "sgpr_spill_count: 0" in assembly and " 0 bytes of scratch" in assembly
    # All four loads are under way before the first product, and nothing waits until the last.
    loop = re.search(r"^(\.LBB\w+):.*s_cbranch\w+ \1$", assembly, re.S | re.M)[0]
    events = re.findall(r"global_(l)oad|v_(?:w|)(m)(?:ma|fma)|(v)mcnt|s_wait_loa(d)cnt", loop)
    assert re.fullmatch("llllm{8,}[vd]+", "".join(map("".join, events)))


def test_a_linked_code_object_reads_as_the_relocatable_one(compiled, llvm, tmp_path):
    program = compiled("gfx942", matmul(64))[-1]
    (tmp_path / "k.o").write_bytes(program.binary)
    subprocess.run([llvm["ld.lld"], "-shared", "k.o", "-o", "k.so"], cwd=tmp_path, check=True)
    ours, linked = map(read_code_object, (program.binary, (tmp_path / "k.so").read_bytes()))
    assert linked.image[linked.entry_offset :].startswith(ours.image[: ours.descriptor_offset - 64])
    assert linked.descriptor._replace(entry_distance=-ours.descriptor_offset) == ours.descriptor
    for damaged in (b"", program.binary[:200], b"#" + program.binary[1:]):
        with pytest.raises(DeviceError, match="code object cannot be read"):
            read_code_object(damaged)


def test_the_loader_resolves_a_reference_to_constants_as_lld_does(llvm, tmp_path):
    source = """@table = internal addrspace(4) constant [4 x i32] [i32 3, i32 1, i32 4, i32 1]
    define protected amdgpu_kernel void @k(ptr addrspace(1) %out, i32 %i) {
      %at = getelementptr i32, ptr addrspace(4) @table, i32 %i
      %x = load i32, ptr addrspace(4) %at
      store i32 %x, ptr addrspace(1) %out
      ret void
    }"""
    (tmp_path / "k.o").write_bytes(binary := compiler_for("gfx1100").compile(source))
    (tmp_path / "script").write_text(SCRIPT)
    command = [llvm["ld.lld"], "-T", "script", "-e", "0", "--oformat=binary", "-o", "image", "k.o"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert "R_AMDGPU_REL32_HI" in disassemble_object(binary, "--reloc")
    assert load_elf(binary).code == (tmp_path / "image").read_bytes()


@pytest.mark.parametrize("arch", [*CHIPS, WAVE64[0]])
def test_the_occupancy_is_the_one_that_llvm_works_out(compiled, arch):
    compiler = compiler_for(arch)
    programs = compiled(arch, lambda: [matmul(size)() for size in (48, 4096)])
    machine = binding.Target.from_triple("amdgcn-amd-amdhsa").create_target_machine(
        compiler.chip.name, f"+wavefrontsize{compiler.wave}", reloc="pic", codemodel="small"
    )
    machine.set_asm_verbosity(True)
    for program in programs:
        module = binding.parse_assembly(program.source)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        occupancy = compiler.resources(program).occupancy
        assert f"; Occupancy: {occupancy}\n" in machine.emit_assembly(module)


def test_debug_4_shows_the_assembly_with_what_it_takes(capsys):
    with Context(DEV="NULL+AMD::gfx942", DEBUG=4):
        matmul(80)()
    shown = capsys.readouterr().err
    assert "amdgpu_kernel" in shown and "\tv_mfma_f32_16x16x16_f16 " in shown
    assert re.search(r"wave64: \d+ VGPRs, [1-9]\d+ bytes of LDS, .* occupancy \d of 8", shown)


@pytest.mark.parametrize(
    ("arch", "renderer", "message"),
    [
        ("gfx1030", "", "does not know the chip 'gfx1030'; it has gfx1100"),
        ("gfx942-wave32", "", "no mode 'wave32'; it has wave64"),
        ("gfx942", "PTX", "no renderer 'PTX'; it has LLVM and HIP"),
        ("gfx942", "HIP", "needs ROCm's libhiprtc, and it is not in .* set ROCM_PATH"),
    ],
)
def test_a_compiler_that_cannot_be_had_says_why(monkeypatch, tmp_path, arch, renderer, message):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(DeviceError, match=message):
        compiler_for(arch, renderer)


def test_an_error_of_hips_compiler_is_shown(rocm):
    with pytest.raises(DeviceError, match="undeclared identifier 'nothing'"):
        compile_hip("int x = nothing;", "gfx942", [])


def test_a_file_from_the_llvm_renderer_is_not_for_rocms_runtime(rocm):
    ours, hips = compiler_for("gfx942"), compiler_for("gfx942", "HIP")
    assert set(hips.requirements()) <= set(ours.capabilities())
    assert not set(ours.requirements()) <= set(hips.capabilities())


OPERATIONS = {
    "matmul": ((37, 70), (70, 51), lambda a, b: a.matmul(b, dtype=total_of(a))),
    "convolution": (
        (1, 9, 7, 7),
        (19, 9, 3, 3),
        lambda x, w: x.conv2d(w, padding=1, dtype=total_of(x)),
    ),
}


def total_of(x):
    return dtypes.float32 if dtypes.is_float(x.dtype) else dtypes.int32


@pytest.mark.parametrize(
    ("arch", "operation", "core"),
    [
        pytest.param(
            *(arch, name, core),
            id=f"{arch}-{name}-{core.factor.name}",
            marks=[] if name == "matmul" and arch in ("gfx1201", "gfx950") else pytest.mark.slow,
        )
        for arch, name in itertools.product([*SIMULATED, *WAVE64], OPERATIONS)
        for core in compiler_for(arch).target.tensor_cores
    ],
)
def test_odd_sizes_use_each_matrix_instruction(compiled, arch, operation, core):
    *shapes, function = OPERATIONS[operation]
    values = [np.random.default_rng(0).integers(-3, 4, shape, np.int8) for shape in shapes]

    def result():
        return function(*(Tensor(x).cast(core.factor).realize() for x in values)).numpy()

    assert core.name.split()[0] in compiled(arch, result)[-1].source
    with Context(DEV="PYTHON"):
        expected = function(*(Tensor(x.astype(np.int32)) for x in values)).numpy()
    with Context(DEV=f"SIM+AMD::{arch}"):
        assert_array_equal(result(), expected)


@pytest.mark.parametrize("arch", SIMULATED)
def test_attention_at_odd_sizes_multiplies_twice_on_the_matrix_cores(compiled, arch):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 45, 24)).astype(np.float16)

    def result():
        return Tensor(q).scaled_dot_product_attention(Tensor(k), Tensor(v)).numpy()

    (program,) = compiled(arch, result)
    assert len(re.findall(r"amdgcn\.(?:wmma|mfma)", program.source)) >= 2
    assert "fmuladd" not in program.source
    weights = np.exp(q.astype(np.float64) @ k.swapaxes(1, 2) / 24**0.5)
    with Context(DEV=f"SIM+AMD::{arch}"):
        np.testing.assert_allclose(result(), weights / weights.sum(2, keepdims=True) @ v, atol=4e-3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("arch", ["gfx1201", "gfx942"])
def test_division_and_roots_are_correctly_rounded_over_all_exponents(arch, dtype):
    a, b = np.frombuffer(np.random.default_rng(0).bytes(1 << 18), dtype).reshape(2, -1)
    with Context(DEV=f"SIM+AMD::{arch}"), np.errstate(all="ignore"):
        assert_array_equal((Tensor(a) / Tensor(b)).numpy(), a / b)
        assert_array_equal(Tensor(a).sqrt().numpy(), np.sqrt(a))


LANES = "barriers", "exchanges", "tensor-cores/rows", "max-with-nans"
test_lanes_meet_on_each_chip = conformance_test(
    *(f"SIM+AMD::{arch}" for arch in [*SIMULATED, *WAVE64]), quick=True, only=LANES
)
test_wave64_passes_the_kit = pytest.mark.slow(conformance_test(*(f"SIM+AMD::{x}" for x in WAVE64)))
test_hip_passes_the_kits_levels_of_lanes = pytest.mark.usefixtures("rocm")(
    conformance_test("SIM+AMD:HIP:gfx1201", "SIM+AMD:HIP:gfx942", quick=True, only=LANES)
)
# conda-forge's ROCm is older than gfx950.
test_hip_passes_the_kit = pytest.mark.slow(
    pytest.mark.usefixtures("rocm")(conformance_test(*(f"SIM+AMD:HIP:{x}" for x in SIMULATED[:3])))
)
