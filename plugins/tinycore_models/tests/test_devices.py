"""A tensor-parallel Llama gives the logits of `transformers`, and the tokens of one device."""

import numpy as np
import pytest
from checks import TOKENS, assert_same_logits, failure, result

from tinycore import GlobalCounters
from tinycore_models.checkpoint import Checkpoint

TWO = ("CPU", "CPU:1")


def test_a_step_moves_only_the_sums_of_each_block(make_llama, tmp_path):
    reference, model = make_llama(), Checkpoint(tmp_path).load_model()
    model.shard_(TWO)
    assert_same_logits(model, reference, [5, 9, 12, 13, 14, 15])
    GlobalCounters.reset()
    model([1], 15)
    # The embedding, and two for each of two blocks; each is 32 float32s.
    assert GlobalCounters.bytes_received == dict.fromkeys(TWO, 5 * 32 * 4)
    assert [x.shard_axis for x in model.blocks[0].cache.stored] == [0, 0]


def test_heads_need_not_divide_among_the_devices(make_llama, tmp_path):
    reference = make_llama(num_hidden_layers=1, tie_word_embeddings=True, attention_bias=True)
    model = Checkpoint(tmp_path).load_model()
    model.shard_((*TWO, "CPU:2"))
    assert_same_logits(model, reference, [1, 2, 3])


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantized_weights_are_divided_too(make_llama, tmp_path, quantize):
    make_llama(num_hidden_layers=1)
    model = Checkpoint(tmp_path).load_model(quantize)
    expected = [model([x], i).numpy() for i, x in enumerate(TOKENS[:2])]
    model.shard_(TWO)
    found = [model([x], i).numpy() for i, x in enumerate(TOKENS[:2])]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_the_command_takes_devices(make_llama, run):
    make_llama()
    alone, divided = (result(run, *x, "the") for x in ([], ["--devices", "CPU:0, CPU:1"]))
    assert divided["tokens"] == alone["tokens"]
    assert "twice" in failure(run, "--devices", "CPU,CPU:0", "the")


def test_gpt2_says_that_it_cannot_be_divided(make_model, run):
    make_model()
    assert "only the Llama family" in failure(run, "--devices", "CPU:0,CPU:1", "the")
