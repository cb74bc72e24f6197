"""Records what tinycore compiles and runs, and shows it in a browser."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

__all__ = ["recording"]


@contextlib.contextmanager
def recording(path: str | os.PathLike[str], rewrites: bool = True) -> Iterator[None]:
    """Write a trace of the `with` block. Without `rewrites` it is a profile, which costs little."""
    from tinycore_viz.recorder import start_recorder  # every program imports this package

    recorder = start_recorder(path, rewrites)
    try:
        yield
    finally:
        recorder.close()
