"""Every hook that a plugin can implement, with `@hookimpl`, in the module its entry point names.

An entry point in the group `tinycore.backends` is named as a device, and its module is imported
when that device is wanted. Those in `tinycore.plugins` are imported when the command line starts
or the first device opens, so they should import little.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

from tinycore.backend.contract import Backend, Program
from tinycore.ir.pattern import Rule
from tinycore.ir.uop import UOp

if TYPE_CHECKING:
    import argparse

hookimpl = pluggy.HookimplMarker("tinycore")
_hookspec = pluggy.HookspecMarker("tinycore")


class Hooks:
    """An implementation may leave out any parameter."""

    @_hookspec
    def tinycore_backends(self) -> Iterable[Backend]:
        """The back ends of this plugin."""
        return ()

    @_hookspec
    def tinycore_commands(
        self, commands: argparse._SubParsersAction[argparse.ArgumentParser]
    ) -> None:
        """Add subcommands. Each sets the default `run`: a function from the parsed arguments to an
        exit status. An OSError, ValueError, RuntimeError or MemoryError becomes a one-line message.
        """

    @_hookspec
    def tinycore_on_rewrite(self, name: str, rule: Rule, before: UOp, after: UOp) -> None:
        """Observe each match in a named rewrite."""

    @_hookspec
    def tinycore_on_launch(self, device: str, program: Program, seconds: float) -> None:
        """Observe each kernel that has run. With an observer, kernels run one at a time."""
