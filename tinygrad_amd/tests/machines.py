"""Simulated machines of a test's own, which it may break, and kernels written by hand."""

import functools

import numpy as np
from tinygrad_amd.compiler.compiler import compiler_for
from tinygrad_amd.driver.device import AMDDevice
from tinygrad_amd.driver.process import Process
from tinygrad_amd.simulator.linux import SimulatedLinux

from tinycore import dtypes
from tinycore.backend import Launch, Program, Region, Slot

WORDS = np.arange(128, dtype=np.int32)
_KERNEL = """
declare i32 @llvm.amdgcn.workitem.id.x()
declare i32 @llvm.amdgcn.workgroup.id.x()
declare ptr addrspace(4) @llvm.amdgcn.dispatch.ptr()
define amdgpu_kernel void @{name}(ptr addrspace(1) %out, ptr addrspace(1) %in, i32 %k) #0 {{
  %item = call i32 @llvm.amdgcn.workitem.id.x()
  %group = call i32 @llvm.amdgcn.workgroup.id.x()
  %first = mul i32 %group, 64
  %i = add i32 %first, %item
  %from = getelementptr i32, ptr addrspace(1) %in, i32 %i
  %to = getelementptr i32, ptr addrspace(1) %out, i32 %i
  %x = load i32, ptr addrspace(1) %from
  {body}
  %result = add i32 %y, %k
  store i32 %result, ptr addrspace(1) %to
  ret void
}}
attributes #0 = {{ "amdgpu-no-queue-ptr" "amdgpu-no-dispatch-id" "amdgpu-no-implicitarg-ptr"
  "amdgpu-no-flat-scratch-init" "amdgpu-flat-work-group-size"="64,64" {more} }}
"""
TRIPLE = "%y = mul i32 %x, 3"
GRID_SIZE = """
  %packet = call ptr addrspace(4) @llvm.amdgcn.dispatch.ptr()
  %size = getelementptr i32, ptr addrspace(4) %packet, i32 3
  %y = load i32, ptr addrspace(4) %size
"""


def through_scratch(words):
    return f"""
  %private = alloca [{words} x i32], addrspace(5)
  %slot = getelementptr i32, ptr addrspace(5) %private, i32 {words - 1}
  store volatile i32 %x, ptr addrspace(5) %slot
  %y = load volatile i32, ptr addrspace(5) %slot
"""


@functools.cache
def program(arch, name="triple", body=TRIPLE):
    """out = body(in) + k, on 128 words."""
    more = '"amdgpu-no-dispatch-ptr"' * ("dispatch" not in body)
    source = _KERNEL.format(name=name, body=body, more=more)
    return Program(
        name, source, compiler_for(arch).compile(source), 2, (dtypes.int32,), (2,), (64,), 0
    )


def open_gpus(arch, count=1, linux=None):
    process = Process(linux or SimulatedLinux(arch, count))
    return [AMDDevice("AMD", compiler_for(arch), process, node) for node in process.nodes]


def load(device, *arguments):
    return device.load(program(device.node.arch, *arguments))


def put(device, values=WORDS):
    device.copy_in(region := Region(device.allocate(values.nbytes)), values.data)
    return region


def get(device, region, like=WORDS):
    device.copy_out((values := np.empty_like(like)).data, region)
    return values


def chain(*kernels):
    """The first reads slot 0, and the rest work in place on slot 1."""
    return [Launch(x, (Slot(1), Slot(min(i, 1))), (0,)) for i, x in enumerate(kernels)]
