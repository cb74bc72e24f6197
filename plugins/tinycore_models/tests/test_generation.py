import numpy as np
import pytest
import torch
import transformers

from tinycore_models.generation import TextStream
from tinycore_models.sampling import Sampler


@pytest.mark.parametrize(
    ("temperature", "top_p"), [(1, 1), (0.5, 1), (1, 0.6), (2, 0.9), (1, 0.01)]
)
def test_samples_follow_the_distribution_of_transformers(temperature, top_p):
    logits = np.random.default_rng(1).normal(0, 2, 12).astype(np.float32)
    scores = transformers.TopPLogitsWarper(top_p)(None, torch.tensor(logits)[None] / temperature)
    expected = scores[0].softmax(0).numpy()
    sampler = Sampler(temperature, top_p, seed=0)
    found = np.bincount([sampler(logits) for _ in range(4000)], minlength=12) / 4000
    np.testing.assert_allclose(found, expected, atol=0.025)
    assert not found[expected == 0].any()


def test_a_tiny_temperature_is_greedy():
    assert Sampler(1e-320)(np.array([1, 3, -np.inf, 2], np.float32)) == 1


def test_a_nan_is_reported():
    with pytest.raises(ValueError, match="logit of nan"):
        Sampler()(np.array([1, np.nan], np.float32))


def test_each_character_is_streamed_with_its_last_byte(tokenizer):
    stream = TextStream(tokenizer)
    pieces = [stream.add(token) for token in tokenizer.encode("aé語🙂b").ids]
    assert pieces == ["a", "", "é", "", "", "語", "", "", "", "🙂", "b"]


def test_any_bytes_stream_as_they_decode(tokenizer):
    for tokens in np.random.default_rng(0).integers(0, 257, (300, 12)).tolist():
        stream = TextStream(tokenizer)
        assert "".join(map(stream.add, tokens)) + stream.finish() == tokenizer.decode(tokens)
