"""The entry point. Every program that opens a device imports it, so it only declares commands."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tinycore.backend import hookimpl

if TYPE_CHECKING:
    import argparse


def _generate(arguments: argparse.Namespace) -> int:
    from tinycore_models.command import generate_command

    return generate_command(arguments)


@hookimpl
def tinycore_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "generate",
        help="continue a text with a language model",
        description="Continue a text with a language model. The speed is reported on stderr.",
    )
    add = parser.add_argument
    add("prompt", help="the text to continue, or the message to a chat model; it may be empty")
    add(
        "--model",
        default="openai-community/gpt2",
        help="a folder, a GGUF file, or NAME or NAME:FILE.gguf on the Hugging Face Hub "
        "(default: %(default)s)",
    )
    add("--max-tokens", type=int, default=64, metavar="N", help="the most to add (default: 64)")
    add(
        "--temperature",
        type=float,
        metavar="T",
        help="0 takes the likeliest token (default: 0, or 1 with --top-p)",
    )
    add(
        "--top-p",
        type=float,
        metavar="P",
        help="sample among the likeliest tokens whose probabilities add up to P",
    )
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add(
        "--quantize",
        choices=("int8", "int4"),
        help="round the weights, and report the change in perplexity",
    )
    add(
        "--perplexity-text",
        metavar="FILE",
        help="the text to measure that change on (default: a short sample of English)",
    )
    add("--devices", metavar="A,B", help="divide a Llama among these, as in CPU:0,CPU:1")
    add("--json", action="store_true", help="print one JSON object when done")
    parser.set_defaults(run=_generate)
