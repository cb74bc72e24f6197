"""Two ways to PTX: LLVM IR for llvmlite, and CUDA C++ for NVRTC or nvcc."""

from tinygrad_nv.renderer.cuda import CUDARenderer
from tinygrad_nv.renderer.ptx import PTXRenderer

__all__ = ["CUDARenderer", "PTXRenderer"]
