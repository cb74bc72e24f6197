"""Kernels as LLVM IR and as HIP C++."""
