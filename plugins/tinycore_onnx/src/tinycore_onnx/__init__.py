"""Runs ONNX models on tinycore."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tinycore_onnx.errors import OnnxError

if TYPE_CHECKING:
    from tinycore_onnx.runner import OnnxRunner

__all__ = ["OnnxError", "OnnxRunner"]


def __getattr__(name: str) -> object:
    # Every program that opens a device imports this package, and `onnx` is slow to import.
    if name == "OnnxRunner":
        from tinycore_onnx.runner import OnnxRunner

        return OnnxRunner
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
