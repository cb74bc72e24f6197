"""Prints a prompt and its first new token, with tinygrad running the source of our GPT-2.

Usage: tinygrad_gpt2.py FOLDER PROMPT
"""

import importlib
import json
import sys
from pathlib import Path

import tinygrad
from tinygrad.nn.state import safe_load
from tokenizers import Tokenizer

sys.modules["tinycore"] = tinygrad  # the switch of the import
gpt2 = importlib.import_module("tinycore_models.gpt2")

folder, prompt = Path(sys.argv[1]), sys.argv[2]
config = gpt2.Config.parse(gpt2.Settings(json.loads((folder / "config.json").read_bytes())))
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
weights = {name: x.to(None) for name, x in safe_load(folder / "model.safetensors").items()}
logits = gpt2.GPT2(config, gpt2.Weights(weights))(tokenizer.encode(prompt).ids, 0)
print(prompt + tokenizer.decode([int(logits.numpy().argmax())]), flush=True)
