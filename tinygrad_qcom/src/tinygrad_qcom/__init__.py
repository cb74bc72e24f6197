"""The Qualcomm back ends of tinycore: Adreno GPUs and the Hexagon DSP."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tinygrad_qcom.camera import from_dma_buf

__all__ = ["from_dma_buf"]


def __getattr__(name: str) -> Any:
    """The driver is imported late, since this package is imported wherever a GPU is looked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tinygrad_qcom import camera

    return getattr(camera, name)
