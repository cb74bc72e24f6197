"""A lazy tensor library and compiler whose hardware targets are plugins."""

from tinycore import nn
from tinycore.backend.contract import DeviceError
from tinycore.ir.dtype import DType, dtypes
from tinycore.ir.uop import Variable
from tinycore.options import Context, getenv
from tinycore.runtime.counters import GlobalCounters
from tinycore.runtime.selection import Device
from tinycore.tensor.autograd import no_grad
from tinycore.tensor.gradient_custom import checkpoint, custom_gradient
from tinycore.tensor.jit import TinyJit
from tinycore.tensor.tensor import Tensor
from tinycore.tensor.trace import JitError

__all__ = [
    "Context",
    "DType",
    "Device",
    "DeviceError",
    "GlobalCounters",
    "JitError",
    "Tensor",
    "TinyJit",
    "Variable",
    "checkpoint",
    "custom_gradient",
    "dtypes",
    "getenv",
    "nn",
    "no_grad",
]
