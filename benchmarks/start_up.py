"""GPT-2 in float32: start-up against tinygrad, and peak memory.

Each line gives both figures from this run and their ratio. The exit status is 1 if a result is
wrong; a missed goal is only reported.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from report import check, is_installed, report

MODEL = "openai-community/gpt2"
PROMPT = "The capital of France is"
NEW_TOKENS, ROUNDS = 32, 3
GENERATE = [sys.executable, "-m", "tinycore", "generate", "--model", MODEL]
TINYGRAD = [sys.executable, str(Path(__file__).parent / "peers" / "tinygrad_gpt2.py")]


class Finished(NamedTuple):
    output: str
    seconds_to_output: float
    peak_bytes: int


def run(command: Sequence[str], environment: Mapping[str, str]) -> Finished:
    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        with subprocess.Popen(
            command, env={**os.environ, **environment}, stdout=subprocess.PIPE, stderr=errors
        ) as process:
            assert process.stdout is not None
            first = process.stdout.read(1)
            seconds = time.perf_counter() - started
            output = (first + process.stdout.read()).decode()
            _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
    return Finished(output, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def start_up(folder: Path) -> None:
    """Cold means no compiled kernels. Both find the weights and the bytecode in the OS's cache."""
    commands = {
        "tinycore": [*GENERATE, "--max-tokens=1", PROMPT],
        "tinygrad": [*TINYGRAD, folder, PROMPT],
    }
    seconds: dict[tuple[str, str], list[float]] = {}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            settings = {"DEV": "CPU", "TINYCORE_CACHE": cache, "CACHEDB": f"{cache}/tinygrad.db"}
            for state in ("cold", "warm"):
                runs = {name: run(list(map(str, x)), settings) for name, x in commands.items()}
                check("first token", runs["tinycore"].output, runs["tinygrad"].output)
                for name, finished in runs.items():
                    seconds.setdefault((name, state), []).append(finished.seconds_to_output)
    for state, goal in (("cold", "at most 0.50"), ("warm", "at most 0.17")):
        ours, theirs = (statistics.median(seconds[name, state]) for name in commands)
        report(f"start to first token, {state}", ours, "tinygrad", theirs, "s", f"(goal: {goal})")


def peak_memory(folder: Path) -> None:
    """The parameters count as weights. The file also has attention masks, which are never read."""
    with open(folder / "model.safetensors", "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    spans = [
        x["data_offsets"] for k, x in header.items() if k[:2] != "__" and ".attn.bias" not in k
    ]
    weights = sum(end - start for start, end in spans)
    cases = [("cold", PROMPT, "(goal: at most 1.50)"), ("cold, full context", " a" * 992, "")]
    for name, prompt, goal in cases:
        with tempfile.TemporaryDirectory() as cache:
            settings = {"DEV": "CPU", "TINYCORE_CACHE": cache}
            peak = run([*GENERATE, f"--max-tokens={NEW_TOKENS}", prompt], settings).peak_bytes
        report(f"peak memory, {name}", peak / 1e6, "its weights", weights / 1e6, "MB", goal)


def main() -> None:
    from tinycore_models.hub import ModelFiles

    run([*GENERATE, "--max-tokens=1", PROMPT], {})  # downloads the model if need be
    folder = ModelFiles(MODEL).find("model.safetensors").parent
    peak_memory(folder)
    if is_installed("tinygrad"):
        start_up(folder)


if __name__ == "__main__":
    main()
