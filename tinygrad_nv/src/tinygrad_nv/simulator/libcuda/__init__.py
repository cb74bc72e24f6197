"""Stands in for `cuda.bindings.driver`: the same functions, which take and return its types."""

from tinygrad_nv.simulator.libcuda.graphs import Graphs as Libcuda

__all__ = ["Libcuda"]
