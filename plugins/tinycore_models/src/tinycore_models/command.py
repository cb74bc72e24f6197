"""`tinycore generate`: streams the text to stdout, and reports the speed on stderr."""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from tinycore import Device
from tinycore_models.checkpoint import Checkpoint
from tinycore_models.decoder import Decoder
from tinycore_models.generation import TextStream, generate
from tinycore_models.sampling import Sampler

_WARM_UP_STEPS = 2  # TinyJit compiles in its first call and captures in its second


def _sampler(arguments: argparse.Namespace) -> Sampler:
    temperature, top_p = arguments.temperature, arguments.top_p
    if temperature is None:
        temperature = 0 if top_p is None else 1
    return Sampler(temperature, 1 if top_p is None else top_p, arguments.seed)


def _quantized(
    checkpoint: Checkpoint, arguments: argparse.Namespace
) -> tuple[Decoder, dict[str, Any]]:
    """The model, and what the JSON object says of its perplexity."""
    from tinycore_models import perplexity

    text = Path(arguments.perplexity_text or perplexity.SAMPLE).expanduser()
    tokens = perplexity.read_tokens(checkpoint, text)
    model = checkpoint.load_model(arguments.quantize)
    before, after = perplexity.change(checkpoint, model, arguments.quantize, tokens)
    print(
        f"{arguments.quantize}: perplexity {before:.2f} -> {after:.2f} ({after / before - 1:+.1%}) "
        f"on {len(tokens)} tokens of {arguments.perplexity_text or 'sample text'}",
        file=sys.stderr,
    )
    return model, {"perplexity": {"before": before, "after": after, "tokens": len(tokens)}}


def generate_command(arguments: argparse.Namespace) -> int:
    if arguments.max_tokens < 1:
        raise ValueError(f"--max-tokens must be at least 1, not {arguments.max_tokens}")
    if arguments.perplexity_text is not None and arguments.quantize is None:
        raise ValueError("--perplexity-text needs --quantize")
    sampler = _sampler(arguments)
    devices = [x.strip() for x in (arguments.devices or Device.DEFAULT).split(",")]
    for device in devices:
        Device[device]  # a device that cannot be had should fail before a download
    checkpoint = Checkpoint(arguments.model)
    chat = None if arguments.raw else checkpoint.encode_chat(arguments.prompt)
    prompt, echo = (chat, "") if chat else (checkpoint.encode(arguments.prompt), arguments.prompt)
    model, quality = (
        _quantized(checkpoint, arguments) if arguments.quantize else (checkpoint.load_model(), {})
    )
    if arguments.devices:
        model.shard_(devices)

    stream = TextStream(checkpoint.tokenizer, continues=bool(echo))
    tokens: list[int] = []
    text, seconds = "", []
    started = time.perf_counter()
    for token in generate(model, prompt, arguments.max_tokens, sampler, checkpoint.end_tokens):
        seconds.append(time.perf_counter() - started)
        piece = "" if token in checkpoint.end_tokens else stream.add(token)
        if not arguments.json:
            print(piece if tokens else echo + piece, end="", flush=True)
        tokens.append(token)
        text += piece
        started = time.perf_counter()
    rest = stream.finish()

    steps = seconds[1 + _WARM_UP_STEPS :] or seconds[1:]
    prefill_rate = len(prompt) / seconds[0]
    decode_rate = len(steps) / sum(steps) if steps else None
    result = {
        "text": text + rest,
        "tokens": tokens,
        "prefill_tokens_per_s": prefill_rate,
        "decode_tokens_per_s": decode_rate,
        **quality,
    }
    print(json.dumps(result) if arguments.json else rest, flush=True)
    if len(tokens) < arguments.max_tokens and tokens[-1] not in checkpoint.end_tokens:
        print(f"stopped: the model's context of {model.context} tokens is full", file=sys.stderr)
    report = f"{', '.join(devices)}: prompt {len(prompt)} tokens, {prefill_rate:.1f} tokens/s; "
    report += f"{len(tokens)} new in {sum(seconds):.2f} s"
    print(report + (f", decoding {decode_rate:.1f} tokens/s" if steps else ""), file=sys.stderr)
    return 0
