"""From a kernel to PTX, and with NVIDIA's tools to machine code. None of it needs a device."""

from tinygrad_nv.compiler.architectures import ARCHITECTURES, architecture_for
from tinygrad_nv.compiler.code import Code
from tinygrad_nv.compiler.compiler import NVCompiler
from tinygrad_nv.compiler.tools import assemble

__all__ = ["ARCHITECTURES", "Code", "NVCompiler", "architecture_for", "assemble"]
