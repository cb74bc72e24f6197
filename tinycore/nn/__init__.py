"""Layers, optimizers and saved state."""

from tinycore.nn import state

__all__ = ["state"]
