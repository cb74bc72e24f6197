"""Runs llama.cpp's programs from PATH, and writes the GGUF files that they need."""

from __future__ import annotations

import json
import os
import runpy
import shutil
import subprocess
from pathlib import Path
from typing import Any

PROGRAMS = ("llama-bench", "llama-completion")
_WRITER = Path(__file__).parents[2] / "plugins/tinycore_models/tests/gguf_files.py"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tinycore-benchmarks")


def is_installed() -> bool:
    if missing := [name for name in PROGRAMS if shutil.which(name) is None]:
        print(f"skipped the comparison with llama.cpp: {missing[0]} is not on PATH")
    return not missing


def gguf_file(name: str, kind: str, reference: Any, tokenizer: Any, splitting: str) -> Path:
    """A `transformers` model with its matrices in `kind`. It is written once."""
    path = _CACHE / f"{name}-{kind}.gguf"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        save = runpy.run_path(str(_WRITER))["save_gguf"]
        save(path.with_suffix(".partial"), reference, tokenizer, kind, splitting).replace(path)
    return path


def _output(program: str, path: Path, threads: int, *arguments: str) -> str:
    command = [program, "-m", str(path), "-t", str(threads), "-ngl", "0", *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def decode_rate(path: Path, threads: int, tokens: int) -> float:
    """Tokens per second from an empty context: the better of two runs, after its own warm-up."""
    options = "-p", "0", "-n", str(tokens), "-r", "2", "-o", "json"
    return max(json.loads(_output("llama-bench", path, threads, *options))[0]["samples_ts"])


def greedy_text(path: Path, threads: int, prompt: str, tokens: int) -> str:
    options = "-p", prompt, "-n", str(tokens), "-c", "512", "--temp", "0", "-no-cnv"
    return _output("llama-completion", path, threads, *options, "--no-display-prompt")
