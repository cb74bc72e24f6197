"""Tensor, one file a topic, and what works on its lazy graphs: realize, gradients, the JIT."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """Ported scripts say `from tinycore.tensor import Tensor`. An import here would be a cycle."""
    if name != "Tensor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.tensor").Tensor
