"""Kernels in the tile language, to read and to run."""
