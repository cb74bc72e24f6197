"""The error for a kernel that no rewrite can fit to its target."""

from __future__ import annotations


class TargetError(RuntimeError):
    """The message goes on from the name of a device: "has no float64 arithmetic; ..."."""
