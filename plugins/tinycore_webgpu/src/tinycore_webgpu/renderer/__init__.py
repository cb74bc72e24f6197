"""Writes a lowered kernel as a WGSL compute shader."""
