"""A Hugging Face checkpoint: its settings, its tokenizer, and the model made from its weights."""

from __future__ import annotations

import os
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tinycore import Tensor
from tinycore.nn import state
from tinycore_models.gpt2 import GPT2, Config
from tinycore_models.hub import ModelFiles, read_json

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_GPT2_END = "<|endoftext|>"


def _read_tokenizer(files: ModelFiles) -> Tokenizer:
    path = files.find("tokenizer.json", "vocab.json")
    merges = files.find("merges.txt") if path.name == "vocab.json" else None
    try:
        if merges is None:
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
            # Settings left over from training would change the prompt.
            tokenizer.no_truncation()
            tokenizer.no_padding()
            return tokenizer
        lines = merges.read_text("utf-8-sig").split("\n")
        pairs = [x.partition(" ")[::2] for x in lines if x and not x.startswith("#version")]
        tokenizer = Tokenizer(models.BPE(read_json(path), pairs))
    except Exception as error:  # the library raises the base class
        raise ValueError(f"{path} is not a valid tokenizer: {error}") from None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if tokenizer.token_to_id(_GPT2_END) is not None:
        tokenizer.add_special_tokens([_GPT2_END])
    return tokenizer


def _read_weights(files: ModelFiles) -> dict[str, Tensor]:
    path = files.find(*_WEIGHT_FILES)
    paths = [path]
    if path.suffix == ".json":
        shards = read_json(path).get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(name, str) and Path(name).name == name for name in shards.values()
        ):
            raise ValueError(f"{path} has no weight_map from tensors to the files beside it")
        paths = [files.find(name) for name in dict.fromkeys(shards.values())]
    if "safetensors" in path.name:
        return state.safe_load(path)
    return {name: tensor for shard in paths for name, tensor in state.torch_load(shard).items()}


class Checkpoint:
    """Reads the small files at once, so that a mistake shows before the weights are downloaded."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._files = ModelFiles(name)
        settings = read_json(self._files.find("config.json"))
        if (kind := settings.get("model_type")) != "gpt2":
            raise ValueError(f"{name} has the architecture {kind!r}; only 'gpt2' is supported")
        self.config = Config.parse(settings)
        self.tokenizer = _read_tokenizer(self._files)
        default = self.tokenizer.token_to_id(_GPT2_END)
        end = settings.get("eos_token_id", default)
        self.end_tokens: list[int] = end if isinstance(end, list) else [] if end is None else [end]
        self._first_token = settings.get("bos_token_id", default)

    def encode(self, prompt: str) -> list[int]:
        """The tokens of a prompt. An empty one is the token that begins a text."""
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise ValueError("the prompt is not valid UTF-8") from None
        tokens = self.tokenizer.encode(prompt).ids
        if len(tokens) > self.config.n_positions:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and the model's context holds only "
                f"{self.config.n_positions}"
            )
        if tokens:
            return tokens
        if not isinstance(self._first_token, int):
            raise ValueError("the prompt is empty, and the model has no token to begin a text with")
        return [self._first_token]

    def load_model(self) -> GPT2:
        """The model, on the default device."""
        weights = _read_weights(self._files)
        try:
            return GPT2(self.config, weights)
        except ValueError as error:
            raise ValueError(f"{self._files.name}: {error}") from None
