"""Which adapter is chosen, and how it ranks. The adapters here are stand-ins."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import wgpu

from tinycore import Context, Device, Tensor
from tinycore.backend import DeviceError
from tinycore_webgpu import backend
from tinycore_webgpu.driver.adapters import adapters
from tinygrad_cpu.backend import CPUBackend


@pytest.fixture
def machine(monkeypatch):
    def with_adapters(*found):
        keys, limits = (
            ("device", "backend_type", "adapter_type"),
            {"max-compute-invocations-per-workgroup": 256},
        )
        made = [SimpleNamespace(info=dict(zip(keys, x)), limits=limits) for x in found]
        monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: made)
        monkeypatch.setattr(backend, "_may_have_a_gpu", lambda: True)
        adapters.cache_clear()
        return backend.WebGPUBackend()

    yield with_adapters
    adapters.cache_clear()


@pytest.mark.parametrize(
    "adapter",
    [
        ("llvmpipe (LLVM 15.0.6, 256 bits)", "Vulkan", "CPU"),
        ("llvmpipe (LLVM 15.0.6, 256 bits)", "OpenGL", "Unknown"),
        ("Microsoft Basic Render Driver", "D3D12", "IntegratedGPU"),
    ],
)
def test_a_driver_that_is_a_cpu_ranks_below_the_cpu(machine, adapter):
    assert 0 < machine(adapter).priority < CPUBackend.priority


def test_the_fastest_kind_of_gpu_comes_first_and_each_is_listed_once(machine):
    found = machine(
        ("llvmpipe", "Vulkan", "CPU"),
        ("large", "OpenGL", "Unknown"),
        ("small", "Vulkan", "IntegratedGPU"),
        ("large", "Vulkan", "DiscreteGPU"),
        ("large", "D3D12", "DiscreteGPU"),
    )
    assert [line.split(",")[0] for line in found.probe()] == ["large", "small", "llvmpipe"]
    assert found.priority > CPUBackend.priority


def test_with_no_adapter_the_error_says_what_to_install_and_kernels_still_compile(machine):
    with pytest.raises(DeviceError, match="mesa-vulkan-drivers"):
        machine().probe()
    with Context(DEV="PYTHON+WEBGPU"):
        assert (Tensor([1, 2]).long() << 40).tolist() == [1 << 40, 2 << 40]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("WEBGPU:9", "there is no adapter 9"),
        ("WEBGPU:GLSL", "only renderer is WGSL"),
        ("WEBGPU::gfx942", "only architecture is baseline"),
        ("SIM+WEBGPU", "no interface SIM"),
    ],
)
def test_a_device_that_cannot_be_had_says_why(device, name, reason):
    with pytest.raises(DeviceError, match=reason):
        Device[name]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_program_runs_quietly_and_a_forked_child_is_refused(device):
    program = """
import os
from tinycore import Tensor
x = Tensor([1, 2])
print((x * 3).tolist(), flush=True)
if not os.fork():
    try:
        (x * 3).tolist()
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    command, environment = (
        [sys.executable, "-W", "ignore", "-c", program],
        os.environ | {"DEV": "WEBGPU"},
    )
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    first, second = done.stdout.splitlines()
    assert (first, done.returncode) == ("[3, 6]", 0) and "forked" in second
    assert [line for line in done.stderr.splitlines() if "lavapipe" not in line] == []
