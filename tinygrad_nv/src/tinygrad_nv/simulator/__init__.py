"""A GPU in NumPy: it executes PTX, and stands in for libcuda and for the kernel driver."""
