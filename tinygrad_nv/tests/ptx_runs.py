"""Runs PTX on NumPy arrays, for the tests of the simulator."""

import numpy as np
from tinygrad_nv.simulator.ptx import AddressSpace, Module


def launch(ptx, name, grid, block, *arguments, **settings):
    """Arrays are passed by address, and changed in place. NumPy scalars are passed by value."""
    kernel, memory = Module(ptx).kernels[name], AddressSpace()
    parameters = bytearray(kernel.parameter_bytes)
    places = zip(arguments, kernel.parameters, strict=True)
    for number, (argument, (offset, size)) in enumerate(places, 1):
        if isinstance(argument, np.ndarray):
            memory.map(number << 36, argument)
            argument = np.uint64(number << 36)
        assert argument.nbytes == size
        parameters[offset : offset + size] = argument.tobytes()
    grid, block = ((*np.atleast_1d(sizes).tolist(), 1, 1)[:3] for sizes in (grid, block))
    return kernel.launch(memory, grid, block, bytes(parameters), **settings)


def module_of(body):
    """A kernel `test(data)`. %data is the buffer, %me the thread, and `tile` is shared."""
    return f"""
    .version 8.4
    .target sm_90
    .address_size 64
    .visible .entry test(.param .u64 data) {{
      .reg .pred %p<4>;
      .reg .b16 %h<4>;
      .reg .b32 %me, %tile, %r<16>;
      .reg .b64 %data, %d<4>;
      .shared .align 16 .b8 tile[4096];
      ld.param.u64 %data, [data];
      mov.u32 %me, %tid.x;
      mov.u32 %tile, tile;
      {body}
      ret;
    }}"""


def run(body, data=None, grid=1, block=64, **settings):
    data = np.zeros(1024, np.uint32) if data is None else data
    return launch(module_of(body), "test", grid, block, data, **settings)
