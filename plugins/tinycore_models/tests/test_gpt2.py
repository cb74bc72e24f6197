"""The model's logits and tokens, against those of `transformers`."""

import pytest
import torch
import transformers
from checks import TOKENS, assert_same_logits

from tinycore import Context, GlobalCounters
from tinycore_models import decoder
from tinycore_models.checkpoint import Checkpoint
from tinycore_models.generation import generate


@pytest.mark.parametrize("device", ["PYTHON", "CPU"])
def test_prefill_and_decode_match_up_to_the_end_of_the_context(make_model, tmp_path, device):
    reference = make_model()
    with Context(DEV=device):
        model = Checkpoint(tmp_path).load_model()
        assert_same_logits(model, reference, [5, 6, 7, 8, 9, 12, 19, 23, 24])
        assert_same_logits(model, reference, [1, 24])


def test_a_long_prompt_goes_in_chunks(make_model, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK", 5)
    reference = make_model()
    assert_same_logits(Checkpoint(tmp_path).load_model(), reference, [21, 22, 24])


@pytest.mark.parametrize(
    "variant",
    [
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16},
        {"shard_size": "20KB"},
        {"tie_word_embeddings": False, "n_inner": 40, "activation_function": "gelu"},
        {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    ],
    ids=lambda variant: "-".join(variant),
)
def test_variants_of_a_checkpoint_match(make_model, tmp_path, variant):
    reference = make_model(**variant)
    assert_same_logits(Checkpoint(tmp_path).load_model(), reference, [7, 8])


def test_a_pytorch_checkpoint_with_no_prefix_matches(make_model, tmp_path):
    reference = make_model()
    (tmp_path / "model.safetensors").unlink()
    torch.save(reference.transformer.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_logits(Checkpoint(tmp_path).load_model(), reference, [7])


def test_a_prompt_of_another_length_compiles_nothing(make_model, tmp_path, capsys):
    make_model(n_embd=18)  # a size that no other test has compiled for
    model = Checkpoint(tmp_path).load_model()
    with Context(DEBUG=1, TINYCORE_CACHE_MB=0):
        model(TOKENS[:3], 0)
        assert "compiled" in capsys.readouterr().err
        Checkpoint(tmp_path).load_model()(TOKENS[:17], 0)
        assert "compiled" not in capsys.readouterr().err


def test_tokens_that_do_not_fit_are_refused(make_model, tmp_path):
    make_model()
    model = Checkpoint(tmp_path).load_model()
    with pytest.raises(ValueError, match="context of 24"):
        model([1, 2], 23)
    with pytest.raises(ValueError, match="token 258"):
        model([258], 0)


def test_the_real_model_gives_the_greedy_tokens_of_transformers_and_copies_no_weights():
    name = "openai-community/gpt2"
    before = GlobalCounters.mem_used
    checkpoint = Checkpoint(name)
    prompt = checkpoint.encode("The capital of France is")
    model = checkpoint.load_model()
    tokens = list(generate(model, prompt, 32))
    reference = transformers.GPT2LMHeadModel.from_pretrained(name)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
    assert prompt == transformers.AutoTokenizer.from_pretrained(name).encode(
        "The capital of France is"
    )
    assert prompt + tokens == expected[0].tolist()
    assert GlobalCounters.mem_used - before < reference.num_parameters() * 4 / 4
