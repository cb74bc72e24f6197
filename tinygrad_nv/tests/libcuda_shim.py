"""Puts the simulator behind a real libcuda.so.1, so that `DEV=NV` runs through the real bindings.

Each function has the C prototype that NVIDIA's cudaTypedefs.h gives for the version that the
bindings ask for. Run as a script, with the library's folder in LD_LIBRARY_PATH, it goes through
everything that the driver does, and prints the functions that were never called. Its arguments are
that header and the version of libcuda, which has no function of a later one.
"""

import ctypes
import gc
import inspect
import os
import re
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
from cuda.bindings import driver
from tinygrad_nv.simulator.chips import chip_for
from tinygrad_nv.simulator.libcuda import Libcuda

from tinycore import Context, Device, Tensor, TinyJit, Variable
from tinycore.backend import DeviceError

SOURCE = """
void *(*resolve)(const char *, int);
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
  int itself = !__builtin_strcmp(name, "cuGetProcAddress");
  *found = itself ? (void *)cuGetProcAddress_v2 : resolve(name, version);
  if (status) *status = !*found;
  return 0;
}
int cuEventElapsedTime(float *time, void *start, void *end) {
  return ((int (*)(float *, void *, void *))resolve("cuEventElapsedTime", 2000))(time, start, end);
}
"""
simulated, kept, result_types = Libcuda(chip_for("sm_90")), [], {}


def prototype(header, name, version):
    """The type of each parameter."""
    found = re.findall(rf"\*PFN_{name}_v(\d+)\)\((.*?)\);", header)
    _, parameters = max((int(since), text) for since, text in found if int(since) <= version)
    return [
        re.sub(r"_v\d|\s*\w+$", "", x.strip()).replace(" *", "*") for x in parameters.split(",")
    ]


def words(address, count):
    return list((ctypes.c_uint64 * count).from_address(address)) if count else []


def from_c(kind, word):
    if kind in ("int", "unsigned int"):
        return ctypes.c_int(word).value
    if kind == "const char*":
        return ctypes.string_at(word)
    if kind.startswith("const CUDA_"):
        return getattr(driver, kind[6:-1])(word)
    if kind.startswith("CU") and not kind.endswith("*"):
        narrow = kind in ("CUdevice", "CUresult") or kind.endswith("_attribute")
        return getattr(driver, kind)(ctypes.c_int(word).value if narrow else word)
    return word


def arguments_of(name, kinds, given):
    values = [from_c(kind, word) for kind, word in zip(kinds, given)]
    if name.startswith("cuGraphAdd"):
        values[1] = [driver.CUgraphNode(x) for x in words(values[1], values[2])]
    if name == "cuModuleLoadDataEx":
        image, count, options, settings = values
        options = [driver.CUjit_option(x) for x in (ctypes.c_int * count).from_address(options)]
        log, size = words(settings, count)
        log = memoryview((ctypes.c_char * size).from_address(log)).cast("B")
        return [ctypes.string_at(image) + b"\0", count, options, [log, size]]
    return values


def to_c(kind, address, value):
    if kind == "char*":
        ctypes.memmove(address, value, len(value))
    elif kind == "const char**":
        kept.append(text := ctypes.create_string_buffer(value))
        ctypes.c_uint64.from_address(address).value = ctypes.addressof(text)
    elif kind == "float*":
        ctypes.c_float.from_address(address).value = value
    else:
        narrow = kind in ("int*", "CUdevice*")
        (ctypes.c_int if narrow else ctypes.c_uint64).from_address(address).value = int(value)


def export(name, kinds):
    is_out = [x.endswith("*") and not x.startswith("const") for x in kinds]
    out = 1 if name == "cuGetErrorString" else 0 if is_out[0] and "Free" not in name else None
    inputs = [i for i in range(len(kinds)) if i != out]

    def call(*given):
        try:
            values = arguments_of(name, [kinds[i] for i in inputs], [given[i] for i in inputs])
            status, *results = getattr(simulated, name)(*values)
            if not int(status):
                result_types[name] = [type(x) for x in (status, *results)]
                if out is not None:
                    to_c(kinds[out], given[out], *results)
            return int(status)
        except BaseException:  # ctypes would swallow it
            traceback.print_exc()
            os._exit(3)

    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * len(kinds))(call)


def compare_types(name):
    binding = getattr(driver, name)

    def call(*arguments):
        result = binding(*arguments)
        if not int(result[0]):
            assert [type(x) for x in result] == result_types[name], name
        return result

    setattr(driver, name, call)


def install(header):
    names = [name for name, _ in inspect.getmembers(Libcuda) if re.match("cu[A-Z]", name)]

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)
    def resolve(name, version):
        if (ours := name.decode().replace("InstantiateWithFlags", "Instantiate")) not in names:
            return None
        if version > simulated.version:
            return None
        kept.append(export(ours, prototype(header, name.decode(), version)))
        return ctypes.cast(kept[-1], ctypes.c_void_p).value

    kept.append(resolve)
    slot = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "resolve")
    slot.value = ctypes.cast(resolve, ctypes.c_void_p).value
    for name in names:
        compare_types(name)
    return names


def tour():
    from test_driver import copy_then_add, program_of

    assert Device.DEFAULT == "NV"
    device = Device["NV"]
    assert (
        device.description == f"simulated H100, 132 SMs, sm_90, CUDA {simulated.version // 1000}.0"
    )
    values = np.arange(600, dtype=np.float32).reshape(20, 30) / 100
    step = TinyJit(lambda x, n: ((x @ x.T).contiguous()[:n].sum() * 2).realize())
    for n in range(1, 6):
        got = step(Tensor(values + n), Variable("n", 1, 20).bind(n)).item()
        np.testing.assert_allclose(got, 2 * ((values + n) @ (values + n).T)[:n].sum(), rtol=1e-5)
    copy_then_add(device)
    assert (Tensor(values) + 1).realize().to("NV:1").tolist() == (values + 1).tolist()
    with Context(DEBUG=2):
        (Tensor(values) * 3).realize()
    sums = []
    thread = threading.Thread(target=lambda: sums.append(Tensor([1, 2]).sum().item()))
    thread.start()
    thread.join()
    assert sums == [3]
    device.load(program_of(device, "", shared_bytes=100 << 10))
    for host in (False, True):
        device.release_memory(device.allocate_memory(100, host))
    gc.collect()
    device.synchronize()
    device.destroy_dropped()
    for wrong, kind, text in [
        (lambda: device.load(program_of(device, "frobnicate;")), DeviceError, "frobnicate"),
        (lambda: device.allocate(1 << 50), MemoryError, "out of memory"),
    ]:
        try:
            wrong()
        except kind as error:
            assert text in str(error), error
        else:
            raise AssertionError(f"no error says {text}")


if __name__ == "__main__":
    simulated.version = int(sys.argv[2])
    offered = install(Path(sys.argv[1]).read_text())
    tour()
    print("never called:", sorted(set(offered) - set(result_types)))
