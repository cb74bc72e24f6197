"""Kernels as NIR and as OpenCL C."""
