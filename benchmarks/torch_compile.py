"""`torch.compile(backend="tinycore")` on `transformers` models, against eager mode and Inductor.

By default the models are cut down to two layers, or ResNet-18, and only inference is timed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from report import is_installed
from timing import race

MODELS = ("BERT", "GPT-2", "ResNet")


def build(name: str, full: bool, training: bool) -> tuple[Any, dict[str, Any]]:
    """A model with random weights, and a batch: one sample for inference, four for training."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    torch.set_grad_enabled(training)
    batch, layers = 4 if training else 1, 12 if full else 2
    inputs, labels = {"input_ids": torch.randint(30000, (batch, 128))}, torch.randint(2, (batch,))
    model: Any
    if name == "BERT":
        config = transformers.BertConfig(num_hidden_layers=layers)
        model = transformers.BertForSequenceClassification(config)
    elif name == "GPT-2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers))
        labels = inputs["input_ids"]
    else:
        small: Any = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
        model = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(**({} if full else small))
        )
        inputs = {"pixel_values": torch.randn(batch, 3, 224, 224)}
    return model.train(training), inputs | ({"labels": labels} if training else {})


def step_of(model: Any, inputs: dict[str, Any]) -> Callable[[], Any]:
    """Gives the logits; or the loss, after a backward pass."""

    def step() -> Any:
        result = model(**inputs)[0]
        if result.requires_grad:
            model.zero_grad()
            result.backward()
        return result.detach()

    return step


def speed(name: str, settings: argparse.Namespace) -> None:
    import torch

    model, inputs = build(name, settings.full, settings.training)
    steps = {"ours": torch.compile(model, backend="tinycore"), "eager": model}
    steps = {key: step_of(network, inputs) for key, network in steps.items()}
    for _ in range(2):
        results = [(torch.manual_seed(1), step())[1] for step in steps.values()]
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    seconds = race(steps, rounds=5, least_seconds=0.2)
    print(
        f"{name:<7} a step        tinycore {seconds['ours'] * 1e3:7.1f} ms   "
        f"eager {seconds['eager'] * 1e3:7.1f} ms   "
        f"{seconds['eager'] / seconds['ours']:.2f}x its speed",
        flush=True,
    )


def first_steps(name: str, settings: argparse.Namespace) -> float:
    """The seconds of the first two steps, since tinycore captures the second."""
    import torch

    model, inputs = build(name, settings.full, settings.training)
    started = time.perf_counter()
    step = step_of(torch.compile(model, backend=settings.cold_process), inputs)
    step()
    step()
    return time.perf_counter() - started


def cold_compile(name: str) -> None:
    """Each back end gets a new process and empty caches. Inductor needs a C++ compiler."""
    seconds = {}
    for backend in ("tinycore", "inductor"):
        with tempfile.TemporaryDirectory() as folder:
            # Inductor keeps its precompiled headers under TMPDIR, apart from its cache.
            caches = dict.fromkeys(["TINYCORE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], folder)
            command = [sys.executable, *sys.argv, "--models", name, "--cold-process", backend]
            done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
        if done.returncode and backend == "inductor":
            return print(f"skipped Inductor on {name}: {done.stderr.strip()[-200:]}")
        if done.returncode:
            sys.exit(done.stderr)
        seconds[backend] = float(done.stdout.split()[-1])
    print(
        f"{name:<7} cold compile  tinycore {seconds['tinycore']:7.1f} s    "
        f"Inductor {seconds['inductor']:4.1f} s    "
        f"{seconds['tinycore'] / seconds['inductor']:.2f} of its time",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="BERT-base, GPT-2 and ResNet-50")
    parser.add_argument("--training", action="store_true", help="forward and backward passes")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument(
        "--cold", nargs="*", choices=MODELS, default=MODELS[:1], help="whose compiles to time"
    )
    parser.add_argument("--cold-process", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if not all(map(is_installed, ("torch", "transformers", "tinycore_torch"))):
        return
    if settings.cold_process:
        return print(first_steps(settings.models[0], settings))
    for name in settings.models:
        speed(name, settings)
    for name in settings.cold:
        cold_compile(name)


if __name__ == "__main__":
    main()
