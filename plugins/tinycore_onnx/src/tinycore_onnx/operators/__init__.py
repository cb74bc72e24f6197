"""The operators, one file a topic. Importing this fills `registry.OPERATORS`."""

from tinycore_onnx.operators import (
    casts,
    control,
    detection,
    elementwise,
    indexing,
    layers,
    quantized,
    random,
    recurrent,
    reductions,
    sampling,
    sequences,
    shapes,
    signals,
    windows,
)

__all__ = [
    "casts",
    "control",
    "detection",
    "elementwise",
    "indexing",
    "layers",
    "quantized",
    "random",
    "recurrent",
    "reductions",
    "sampling",
    "sequences",
    "shapes",
    "signals",
    "windows",
]
