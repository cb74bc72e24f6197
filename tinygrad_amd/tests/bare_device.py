"""A device that hands kernels straight to the simulator's executor, with no driver between."""

import struct

import numpy as np
from tinygrad_amd.compiler.code_object import read_code_object
from tinygrad_amd.compiler.compiler import compiler_for
from tinygrad_amd.simulator.isa import AddressSpace, Dispatch, Executor

from tinycore.backend import Device


class BareDevice(Device):
    """Each allocation has a mapping of its own, so an access past its last 64 bytes faults."""

    def __init__(self, arch, renderer=""):
        self.compiler = compiler_for(arch, renderer)
        self.space, self.next_address = AddressSpace(), 0x7F00FFFF0000
        self.executor = Executor(self.compiler.chip.name, self.space)

    def allocate(self, nbytes):
        address = self.next_address
        # A scalar load may be widened to the next multiple of its size.
        self.space.map(address, np.full(-(-max(nbytes, 1) // 64) * 64, 0xEE, np.uint8))
        self.next_address += (nbytes + 8192) // 4096 * 4096
        return address

    def free(self, handle, nbytes):
        self.space.unmap(handle)

    def copy_in(self, destination, source):
        self.space.write(sum(destination), source)

    def copy_out(self, destination, source):
        destination[:] = self.space.read(sum(source), destination.nbytes)

    def upload(self, data):
        address = self.allocate(len(data))
        self.space.write(address, data)
        return address

    def load(self, program):
        code = read_code_object(program.binary)
        return program, code.descriptor, self.upload(code.image) + code.entry_offset

    def launch(self, loaded, buffers, scalars):
        program, descriptor, entry = loaded
        layout = "Q" * len(buffers) + "".join(np.dtype(x.name).char for x in program.scalar_types)
        arguments = self.upload(struct.pack(layout, *map(sum, buffers), *scalars).ljust(4096))
        grid, workgroup = ((*sizes, 1, 1, 1)[:3] for sizes in (program.grid, program.workgroup))
        registers = descriptor.rsrc1, descriptor.rsrc2, descriptor.rsrc3
        user_data = divmod(arguments, 1 << 32)[::-1]
        memories = descriptor.group_segment_bytes, descriptor.private_segment_bytes
        self.executor.run(
            Dispatch(entry, grid, workgroup, descriptor.wave, *registers, user_data, *memories)
        )
        self.free(arguments, 0)
