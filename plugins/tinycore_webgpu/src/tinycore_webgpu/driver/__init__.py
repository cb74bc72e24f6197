"""Finds adapters and runs shaders on them, through `wgpu`."""
