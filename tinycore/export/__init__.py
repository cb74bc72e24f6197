"""A captured `TinyJit` as one file, which runs with neither the model's code nor a compile."""

from tinycore.export.loading import LoadedJit, load_jit
from tinycore.export.saving import save_jit

__all__ = ["LoadedJit", "load_jit", "save_jit"]
