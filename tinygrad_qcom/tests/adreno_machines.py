"""Simulated Adrenos that a test may break, and programs to run on them."""

from unittest import mock

import numpy as np
from tinygrad_qcom.compiler.chips import CHIPS
from tinygrad_qcom.compiler.compiler import compiler_for
from tinygrad_qcom.driver.context import Context as KGSLContext
from tinygrad_qcom.driver.device import AdrenoDevice
from tinygrad_qcom.simulator.linux import SimulatedLinux

from tinycore import Context, Device, Tensor
from tinycore.backend import Program, Region


def fresh_device(chip="a630"):
    return AdrenoDevice("FRESH", compiler_for(chip), KGSLContext(SimulatedLinux(CHIPS[chip])))


def compiled(work, chip="a630", renderer="", **options):
    """The programs that `work` launches, with no device."""
    name, programs = f"NULL+QCOM:{renderer}:{chip}", []
    with (
        Context(DEV=name, **options),
        mock.patch.object(Device[name], "launch", lambda x, *_: programs.append(x)),
    ):
        work()
    return programs


def filled(*shape, dtype="float32"):
    return Tensor(np.ones(shape, dtype)).realize()


def by_hand(lines, chip="a630", items=64, grid=(1,), shared=0):
    """A program of NIR lines. %buffer is its one argument, %item and %group its position."""
    source = f"""shader workgroup={items} shared={shared} scratch=0 arguments=4 images=0
        %zero = const 32 0
        %low = @load_const_ir3 32x1 %zero base=0
        %high = @load_const_ir3 32x1 %zero base=1
        %buffer = pack_64_2x32_split %low %high
        %items = @load_local_invocation_id 32x3
        %item = channel %items 0
        %groups = @load_workgroup_id 32x3
        %group = channel %groups 0
        {lines.strip()}"""
    binary = compiler_for(chip).compile(source)
    return Program("by_hand", source, binary, 1, (), grid, (items,), 0)


def run(device, program, *arrays):
    """What the buffers hold afterwards."""
    regions = [Region(device.allocate(x.nbytes)) for x in arrays]
    for region, array in zip(regions, arrays):
        device.copy_in(region, array.data)
    device.launch(device.load(program), regions, [])
    results = list(map(np.empty_like, arrays))
    for region, result in zip(regions, results):
        device.copy_out(result.data, region)
    return results
