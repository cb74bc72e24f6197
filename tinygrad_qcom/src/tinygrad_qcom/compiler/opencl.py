"""An OpenCL library through ctypes: the only documented way to Qualcomm's compiler."""

from __future__ import annotations

import ctypes
import weakref
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from tinycore.backend import DeviceError

LIBRARIES = ("libOpenCL.so.1", "libOpenCL.so", "/vendor/lib64/libOpenCL.so")
CONSTANTS = {
    "CL_MEM_OBJECT_ALLOCATION_FAILURE": -4,
    "CL_OUT_OF_HOST_MEMORY": -6,
    "CL_INVALID_BUFFER_SIZE": -61,
    "CL_DEVICE_TYPE_ALL": 0xFFFFFFFF,
    "CL_PLATFORM_NAME": 0x0902,
    "CL_DEVICE_MEM_BASE_ADDR_ALIGN": 0x1019,
    "CL_DEVICE_NAME": 0x102B,
    "CL_DRIVER_VERSION": 0x102D,
    "CL_DEVICE_VERSION": 0x102F,
    "CL_DEVICE_EXTENSIONS": 0x1030,
    "CL_DEVICE_IMAGE_PITCH_ALIGNMENT": 0x104A,
    "CL_DEVICE_IMAGE_BASE_ADDRESS_ALIGNMENT": 0x104B,
    "CL_PROGRAM_BINARY_SIZES": 0x1165,
    "CL_PROGRAM_BINARIES": 0x1166,
    "CL_PROGRAM_BUILD_LOG": 0x1183,
    "CL_MEM_READ_WRITE": 1,
    "CL_BUFFER_CREATE_TYPE_REGION": 0x1220,
    "CL_MEM_OBJECT_IMAGE2D": 0x10F1,
    "CL_RGBA": 0x10B5,
    "CL_HALF_FLOAT": 0x10DD,
    "CL_FLOAT": 0x10DE,
}
_OUT_OF_MEMORY = list(CONSTANTS.values())[:3]

# Each one's arguments, a letter for each. Those named Create also end in a pointer to the status.
_KINDS = {"p": c_void_p, "u": c_uint32, "l": c_uint64, "z": c_size_t}
FUNCTIONS = {
    "GetPlatformIDs": "upp",
    "GetPlatformInfo": "puzpp",
    "GetDeviceIDs": "plupp",
    "GetDeviceInfo": "puzpp",
    "CreateContext": "puppp",
    "CreateCommandQueue": "ppl",
    "CreateProgramWithSource": "pupp",
    "CreateProgramWithBinary": "pupppp",
    "BuildProgram": "pupppp",
    "GetProgramInfo": "puzpp",
    "GetProgramBuildInfo": "ppuzpp",
    "CreateKernel": "pp",
    "SetKernelArg": "puzp",
    "CreateBuffer": "plzp",
    "CreateSubBuffer": "plup",
    "CreateImage": "plppp",
    "EnqueueReadBuffer": "ppuzzpupp",
    "EnqueueWriteBuffer": "ppuzzpupp",
    "EnqueueCopyBuffer": "pppzzzupp",
    "EnqueueCopyBufferToImage": "pppzppupp",
    "EnqueueCopyImageToBuffer": "pppppzupp",
    "EnqueueNDRangeKernel": "ppupppupp",
    "Finish": "p",
    **dict.fromkeys(("ReleaseMemObject", "ReleaseKernel", "ReleaseProgram"), "p"),
}


class ImageDescription(ctypes.Structure):
    """`cl_image_desc`."""

    _fields_ = (
        ("image_type", c_uint32),
        *((f"image_{x}", c_size_t) for x in ("width", "height", "depth", "array_size")),
        *((f"image_{x}_pitch", c_size_t) for x in ("row", "slice")),
        ("num_mip_levels", c_uint32),
        ("num_samples", c_uint32),
        ("buffer", c_void_p),
    )


class Owned:
    """An OpenCL object, which is released when this is dropped. Queued work keeps it alive."""

    def __init__(self, handle: int, release: Any) -> None:
        self._as_parameter_ = c_void_p(handle)
        weakref.finalize(self, release, handle).atexit = False


def _library() -> ctypes.CDLL:
    for name in LIBRARIES:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    raise DeviceError(
        "there is no libOpenCL.so: install the board's OpenCL package, or use DEV=QCOM"
    )


class Runtime:
    """The first device of the platform whose name holds `vendor`."""

    def __init__(self, vendor: str) -> None:
        self.library = _library()
        for name, kinds in FUNCTIONS.items():
            function = getattr(self.library, f"cl{name}")
            creates = name.startswith("Create")
            function.argtypes = [_KINDS[kind] for kind in kinds + "p" * creates]
            function.restype = c_void_p if creates else c_int32
        platforms, count = (c_void_p * 32)(), c_uint32()
        self.library.clGetPlatformIDs(len(platforms), platforms, byref(count))
        names = {
            _text(self._ask("GetPlatformInfo", x, CONSTANTS["CL_PLATFORM_NAME"])): x
            for x in platforms[: count.value]
        }
        chosen = [x for name, x in names.items() if vendor.lower() in name.lower()]
        if not chosen:
            raise DeviceError(
                f"no OpenCL platform is named {vendor!r}; there is {', '.join(names) or 'none'}. "
                "DEV=QCOM needs none, and DEV=SIM+QCOM:CL needs PoCL (apt install pocl-opencl-icd)"
            )
        self.device, every_kind = c_void_p(), CONSTANTS["CL_DEVICE_TYPE_ALL"]
        self.call("GetDeviceIDs", chosen[0], every_kind, 1, byref(self.device), None)
        self.context = self.create("Context", None, 1, byref(self.device), None, None)
        facts = ("CL_DEVICE_NAME", "CL_DEVICE_VERSION", "CL_DRIVER_VERSION")
        self.identity = ", ".join(_text(self.fact(name)) for name in facts)

    def _check(self, name: str, status: int) -> None:
        if status in _OUT_OF_MEMORY:
            raise MemoryError(f"cl{name} found no memory")
        if status:
            raise DeviceError(f"cl{name} failed with OpenCL's error {status}")

    def call(self, name: str, *arguments: Any) -> None:
        self._check(name, getattr(self.library, f"cl{name}")(*arguments))

    def create(self, what: str, *arguments: Any) -> int:
        status = c_int32()
        handle = getattr(self.library, f"clCreate{what}")(*arguments, byref(status))
        self._check(f"Create{what}", status.value)
        return handle

    def _ask(self, function: str, *subject: Any) -> bytes:
        length = c_size_t()
        self.call(function, *subject, 0, None, byref(length))
        answer = ctypes.create_string_buffer(length.value)
        self.call(function, *subject, length.value, answer, None)
        return answer.raw

    def fact(self, name: str) -> bytes:
        return self._ask("GetDeviceInfo", self.device, CONSTANTS[name])

    def build(self, code: bytes, is_source: bool) -> Owned:
        start, length, device = (
            byref(c_char_p(code)),
            byref(c_size_t(len(code))),
            byref(self.device),
        )
        if is_source:
            handle = self.create("ProgramWithSource", self.context, 1, start, length)
        else:
            handle = self.create("ProgramWithBinary", self.context, 1, device, length, start, None)
        program = Owned(handle, self.library.clReleaseProgram)
        if self.library.clBuildProgram(program, 1, device, b"-cl-std=CL1.2 -w", None, None):
            log = CONSTANTS["CL_PROGRAM_BUILD_LOG"]
            complaint = _text(self._ask("GetProgramBuildInfo", program, self.device, log))
            raise DeviceError(f"the OpenCL compiler refused a kernel: {complaint}")
        return program

    def compile(self, source: str) -> bytes:
        program = self.build(source.encode(), True)
        size = self._ask("GetProgramInfo", program, CONSTANTS["CL_PROGRAM_BINARY_SIZES"])
        binary = ctypes.create_string_buffer(int.from_bytes(size, "little"))
        place = byref(c_void_p(ctypes.addressof(binary)))
        self.call("GetProgramInfo", program, CONSTANTS["CL_PROGRAM_BINARIES"], 8, place, None)
        return binary.raw


def _text(answer: bytes) -> str:
    return answer.rstrip(b"\0").decode(errors="replace")
