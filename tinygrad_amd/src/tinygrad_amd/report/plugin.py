"""Adds the command. Every process that opens a device imports this, so it imports nothing more."""

from __future__ import annotations

from typing import Any

from tinycore.backend import hookimpl


def _report(arguments: Any) -> int:
    from tinygrad_amd.report.command import print_report

    return print_report(arguments.device, arguments.quick, arguments.checks, arguments.timeout)


@hookimpl
def tinycore_commands(commands: Any) -> None:
    summary = "run the conformance kit on an AMD GPU, and a benchmark beside PyTorch"
    parser = commands.add_parser("amd-report", help=summary, description=summary)
    parser.set_defaults(run=_report)
    parser.add_argument("device", nargs="?", default="AMD", help="AMD (default), AMD:1, HIP+AMD")
    parser.add_argument("--quick", action="store_true", help="the short kit, and tiny sizes")
    parser.add_argument("--checks", metavar="NAMES", help="as `tinycore check --only` takes them")
    parser.add_argument(
        "--timeout", type=int, default=900, metavar="SECONDS", help="for each part (default 900)"
    )
