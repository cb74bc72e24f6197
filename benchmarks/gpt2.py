"""GPT-2 in float32: speed against `transformers`, start-up against tinygrad, and peak memory.

Each line gives both figures from this run and their ratio. The exit status is 1 if a result is
wrong; a missed goal is only reported.
"""

from __future__ import annotations

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

MODEL = "openai-community/gpt2"
PROMPT = "The capital of France is"
NEW_TOKENS, LONG_PROMPT, ROUNDS = 32, 256, 3
GENERATE = [sys.executable, "-m", "tinycore", "generate", "--model", MODEL, PROMPT]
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


def report(work: str, ours: float, peer: str, theirs: float, unit: str, goal: str = "") -> None:
    print(
        f"{work:<30} tinycore {ours:8.2f}  {peer:>12} {theirs:8.2f} {unit:<8} "
        f"ratio {ours / theirs:5.2f}  {goal and f'(goal: {goal})'}".rstrip(),
        flush=True,
    )


def check(what: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        sys.exit(f"wrong {what}: {ours!r}, where the peer has {theirs!r}")


def is_installed(peer: str) -> bool:
    if importlib.util.find_spec(peer) is None:
        print(f"skipped the comparison with {peer}: it is not installed")
        return False
    return True


def start_up(folder: Path) -> None:
    """Cold means no compiled kernels. Both find the weights and the bytecode in the OS's cache."""
    commands = {"tinycore": [*GENERATE, "--max-tokens=1"], "tinygrad": [*TINYGRAD, folder, PROMPT]}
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
        report(f"start to first token, {state}", ours, "tinygrad", theirs, "s", goal)


def peak_memory(folder: Path) -> None:
    """The parameters count as weights. The file also has attention masks, which are never read."""
    with open(folder / "model.safetensors", "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    spans = [
        x["data_offsets"] for k, x in header.items() if k[:2] != "__" and ".attn.bias" not in k
    ]
    weights = sum(end - start for start, end in spans)
    with tempfile.TemporaryDirectory() as cache:
        settings = {"DEV": "CPU", "TINYCORE_CACHE": cache}
        peak = run([*GENERATE, f"--max-tokens={NEW_TOKENS}"], settings).peak_bytes
    report("peak memory, cold", peak / 1e6, "its weights", weights / 1e6, "MB", "at most 1.50")


def timed(tokens: Iterator[int]) -> tuple[list[int], float, float]:
    """The tokens, the seconds to the first, and the seconds for the rest."""
    started = time.perf_counter()
    first = next(tokens)
    middle = time.perf_counter()
    return [first, *tokens], middle - started, time.perf_counter() - middle


def speed() -> None:
    import torch
    import transformers

    from tinycore import Context
    from tinycore_models.checkpoint import Checkpoint
    from tinycore_models.generation import generate

    transformers.logging.disable_progress_bar()
    reference = transformers.GPT2LMHeadModel.from_pretrained(MODEL, dtype=torch.float32)

    def theirs(prompt: list[int], count: int) -> Iterator[int]:
        """A bare loop, which is a little faster than `generate`."""
        fresh, cache = prompt, None
        for _ in range(count):
            with torch.inference_mode():
                out = reference(torch.tensor([fresh]), cache=cache, logits_to_keep=1)
            fresh, cache = [int(out.logits[0, -1].argmax())], out.cache
            yield fresh[0]

    def race(prompt: list[int], count: int) -> list[tuple[float, float]]:
        """The best times of each, taking turns, after two rounds to warm up."""
        runners: list[Callable[..., Iterator[int]]] = [lambda *x: generate(model, *x), theirs]
        rounds = [[timed(x(prompt, count)) for x in runners] for _ in range(2 + ROUNDS)]
        for mine, peers in rounds:
            check("tokens", mine[0], peers[0])
        return [(min(x[1] for x in side), min(x[2] for x in side)) for side in zip(*rounds[2:])]

    with Context(DEV="CPU"):
        checkpoint = Checkpoint(MODEL)
        model = checkpoint.load_model()
        ours, peer = ((NEW_TOKENS - 1) / x[1] for x in race(checkpoint.encode(PROMPT), NEW_TOKENS))
        report("decode", ours, "transformers", peer, "tokens/s", "at least 1.50")
        text = " ".join(f"{n} plus one is {n + 1}." for n in range(60))
        prompt = checkpoint.encode(text)[:LONG_PROMPT]
        ours, peer = (len(prompt) / x[0] for x in race(prompt, 1))
        report(f"prefill of {len(prompt)} tokens", ours, "transformers", peer, "tokens/s")


def main() -> None:
    from tinycore_models.hub import ModelFiles

    run([*GENERATE, "--max-tokens=1"], {})  # downloads the model if need be
    folder = ModelFiles(MODEL).find("model.safetensors").parent
    peak_memory(folder)  # before torch is imported: a child starts with its parent's peak
    if is_installed("tinygrad"):
        start_up(folder)
    if is_installed("torch") and is_installed("transformers"):
        speed()


if __name__ == "__main__":
    main()
