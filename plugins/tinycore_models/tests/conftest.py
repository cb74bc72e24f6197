import os

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

os.environ.setdefault("SPEC", "1")

END = "<|endoftext|>"


def byte_tokenizer():
    """One token a byte, one merge, and the end of a text as token 257."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th", END]
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(alphabet)}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    return tokenizer


@pytest.fixture
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def make_model(tmp_path, tokenizer):
    """Saves a tiny random GPT-2 in `tmp_path`, and returns it as a float32 `transformers` model."""

    def make(dtype=torch.float32, shard_size="1GB", **changes):
        sizes = {"vocab_size": 258, "n_positions": 24, "n_embd": 24, "n_layer": 2, "n_head": 3}
        config = transformers.GPT2Config(bos_token_id=257, eos_token_id=257, **sizes | changes)
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
        for parameter in model.parameters():  # biases start as 0, which would hide their loss
            parameter.normal_(0, 0.5)
        model.to(dtype).save_pretrained(tmp_path, max_shard_size=shard_size)
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        return model.float()

    transformers.logging.disable_progress_bar()
    return make
