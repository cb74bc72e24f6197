"""The entry point. Every program imports it, so it only declares the command and reads `VIZ`."""

from __future__ import annotations

import atexit
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tinycore import getenv
from tinycore.backend import hookimpl

if TYPE_CHECKING:
    import argparse

DEFAULT_TRACE = "tinycore.trace"


@hookimpl
def tinycore_start() -> None:
    wanted = os.environ.get("VIZ", "").strip()
    if wanted in ("", "0"):
        return
    from tinycore_viz.recorder import start_recorder

    path = Path(DEFAULT_TRACE if wanted.isdecimal() else wanted).expanduser()
    path = path / DEFAULT_TRACE if path.is_dir() else path
    rewrites = bool(getenv("VIZ_REWRITES", 1))
    try:
        recorder = start_recorder(path, rewrites)
    except BlockingIOError:  # children and ranks inherit VIZ
        path = path.with_stem(f"{path.stem}.{os.getpid()}")
        recorder = start_recorder(path, rewrites)
    atexit.register(recorder.close)
    # Said now, since a crash would leave no later chance.
    print(
        f"Recording a trace. Open it with: tinycore viz {shlex.quote(str(path))}", file=sys.stderr
    )


def _run(arguments: argparse.Namespace) -> int:
    from tinycore_viz.command import viz_command

    return viz_command(arguments)


@hookimpl
def tinycore_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "viz",
        help="show a trace in the browser",
        description="Show a trace that `VIZ=1 python script.py` has recorded.",
    )
    add = parser.add_argument
    add("trace", nargs="?", default=DEFAULT_TRACE, metavar="TRACE", help="default: %(default)s")
    add("--summary", action="store_true", help="print the slowest kernels and rules, and exit")
    add("--chrome", metavar="FILE", help="write Chrome's trace format, for Perfetto, and exit")
    add("--port", type=int, default=0, help="on 127.0.0.1 (default: any that is free)")
    add("--open", action="store_true", help="also open the page in the default browser")
    parser.set_defaults(run=_run)
