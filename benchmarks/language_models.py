"""GPT-2 and SmolLM2: decode against llama.cpp and `transformers`, and prefill against the latter.

Each line gives the best figure of each side from rounds in which they take turns. The share of
bandwidth counts each weight's bytes once a token. The exit status is 1 if a result is wrong; a
missed goal is only reported.
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from peers import llama_cpp
from report import check, is_installed, report
from timing import wait_until_idle

from tinycore import Context
from tinycore_models.checkpoint import Checkpoint
from tinycore_models.decoder import Decoder
from tinycore_models.generation import generate

MODELS = {
    "GPT-2": ("openai-community/gpt2", "gpt-2"),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
}
PROMPT = "The capital of France is"
# Rounding moves logits a little, so llama.cpp is compared where no token is in doubt.
SURE_PROMPT, SURE_TOKENS = "one, two, three, four, five, six, seven,", 8
NEW_TOKENS, LONG_PROMPT, ROUNDS = 32, 256, 3


def best_rates(*contestants: Callable[[], float]) -> list[float]:
    def paused(contestant: Callable[[], float]) -> float:
        wait_until_idle()
        return contestant()

    rounds = [list(map(paused, contestants)) for _ in range(ROUNDS)]
    return [max(rates) for rates in zip(*rounds)]


def rate(tokens: Iterator[int], count: int) -> float:
    """`count` over the seconds until `tokens` ends."""
    started = time.perf_counter()
    list(tokens)
    return count / (time.perf_counter() - started)


def decode_rate(tokens: Iterator[int]) -> float:
    next(tokens)  # the prefill
    return rate(tokens, NEW_TOKENS)


class Contest:
    """One model, and its float32 twin in `transformers`."""

    def __init__(self, label: str, roofline: Any) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self.label, self.roofline, self.threads = label, roofline, torch.get_num_threads()
        name, self.splitting = MODELS[label]
        self.checkpoint = Checkpoint(name)
        self.prompt = self.checkpoint.encode(PROMPT)
        self.reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        self.weights = self.reference.num_parameters()
        self.expected = list(self.theirs(self.prompt, NEW_TOKENS + 1))

    def theirs(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """A bare loop, which is a little faster than `generate`."""
        import torch

        fresh, cache = prompt, None
        for _ in range(count):
            with torch.inference_mode():
                out = self.reference(torch.tensor([fresh]), cache=cache, logits_to_keep=1)
            fresh, cache = [int(out.logits[0, -1].argmax())], out.cache
            yield fresh[0]

    def ours(self, model: Decoder) -> Iterator[int]:
        return generate(model, self.prompt, NEW_TOKENS + 1)

    def report_decode(
        self, form: str, rates: Sequence[float], peer: str, nbytes: float, goal: str
    ) -> None:
        share = rates[0] * nbytes / self.roofline.bytes_per_second
        note = f"{share:4.0%} of bandwidth  {goal and f'(goal: {goal})'}"
        report(f"{self.label} decode, {form}", rates[0], peer, rates[1], "tokens/s", note)

    def against_transformers(self) -> None:
        model = self.checkpoint.load_model()
        check("tokens", list(self.ours(model)), self.expected)
        rates = best_rates(
            lambda: decode_rate(self.ours(model)),
            lambda: decode_rate(self.theirs(self.prompt, NEW_TOKENS + 1)),
        )
        form, size, goal = ("float32", 4, "1.50") if self.label == "GPT-2" else ("bfloat16", 2, "")
        self.report_decode(form, rates, "transformers", size * self.weights, goal)

        text = " ".join(f"{n} plus one is {n + 1}." for n in range(60))
        prompt = self.checkpoint.encode(text)[:LONG_PROMPT]
        check("token", list(generate(model, prompt, 1)), list(self.theirs(prompt, 1)))
        ours, peer = best_rates(
            lambda: rate(generate(model, prompt, 1), len(prompt)),
            lambda: rate(self.theirs(prompt, 1), len(prompt)),
        )
        # The tables are read by row, or for the last token only.
        flops = 2 * self.reference.num_parameters(exclude_embeddings=True) * ours
        note = f"{flops / self.roofline.flops:4.0%} of arithmetic  (goal: 1.10)"
        work = f"{self.label} prefill of {len(prompt)} tokens"
        report(work, ours, "transformers", peer, "tokens/s", note)

    def against_llama_cpp(self, kind: str) -> None:
        """Both read one GGUF file. For Q8_0, tinycore also runs its own 8-bit weights."""
        tokenizer = self.checkpoint.tokenizer
        path = llama_cpp.gguf_file(self.label, kind, self.reference, tokenizer, self.splitting)
        models = {f"GGUF {kind}": (Checkpoint(path).load_model(), path.stat().st_size)}
        if kind == "F32":
            check("tokens", list(self.ours(models["GGUF F32"][0])), self.expected)
        else:
            models["--quantize int8"] = self.checkpoint.load_model("int8"), self.weights
        expected = llama_cpp.greedy_text(path, self.threads, SURE_PROMPT, SURE_TOKENS)
        for model, _ in models.values():
            tokens = list(generate(model, self.checkpoint.encode(SURE_PROMPT), SURE_TOKENS))
            check("text", tokenizer.decode(tokens).strip(), expected.strip())
        *ours, peer = best_rates(
            *(lambda x=model: decode_rate(self.ours(x)) for model, _ in models.values()),
            lambda: llama_cpp.decode_rate(path, self.threads, NEW_TOKENS),
        )
        goal = "1.20, or 85%" if kind == "F32" else "1.00"
        for (form, (_, nbytes)), mine in zip(models.items(), ours):
            self.report_decode(form, (mine, peer), f"llama.cpp {kind}", nbytes, goal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of a name such as 'SmolLM2 Q8_0'")
    only = parser.parse_args().only.lower()
    if not (is_installed("torch") and is_installed("transformers")):
        return
    from roofline import measure_roofline

    kinds = ["transformers"] + ["F32", "Q8_0"] * (llama_cpp.is_installed() and is_installed("gguf"))
    chosen = [x for x in itertools.product(MODELS, kinds) if only in " ".join(x).lower()]
    with Context(DEV="CPU"):
        print(roofline := measure_roofline(), flush=True)
        for label, rows in itertools.groupby(chosen, lambda x: x[0]):
            contest = Contest(label, roofline)
            for _, kind in rows:
                if kind == "transformers":
                    contest.against_transformers()
                else:
                    contest.against_llama_cpp(kind)


if __name__ == "__main__":
    main()
