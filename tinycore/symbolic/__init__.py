"""Symbolic math: bounds, affine indexes, div and mod, validity masks."""
