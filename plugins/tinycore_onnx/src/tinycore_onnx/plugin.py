"""The entry point. Every program that opens a device imports it, so it only declares commands."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tinycore.backend import hookimpl

if TYPE_CHECKING:
    import argparse


def _run(arguments: argparse.Namespace) -> int:
    from tinycore_onnx.command import onnx_command

    return onnx_command(arguments)


@hookimpl
def tinycore_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "onnx",
        help="show an ONNX model's inputs and time it",
        description="Show an ONNX model's inputs and outputs, and time it on made-up inputs.",
    )
    add = parser.add_argument
    add("model", help="an .onnx file")
    add(
        "--dim",
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="the size of a dynamic axis (default: 1)",
    )
    add(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=AxBxC",
        help="the whole shape of an input, for axes that have no name",
    )
    add(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="an input from a .npy file, in place of a made-up one",
    )
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--export",
        metavar="FILE",
        help="in place of timing, save it compiled for these shapes and for DEV, for `load_jit`",
    )
    either("--compare", action="store_true", help="check results and time against onnxruntime's")
    add(
        "--tolerance",
        type=float,
        metavar="T",
        help="the largest error that --compare accepts, as a share of an output's largest value "
        "(default: 0.001; 0.01 with half floats; 0.1 for a quantised model)",
    )
    parser.set_defaults(run=_run)
