"""Rounded weights, and the perplexities that are reported for them."""

import numpy as np
import pytest
import torch
from checks import TOKENS, assert_same_logits, failure, greedy, result

from tinycore import Tensor
from tinycore_models import decoder, perplexity
from tinycore_models.checkpoint import Checkpoint
from tinycore_models.matrices import Dense
from tinycore_models.quantize import quantized


def rounded(array, scheme, is_table=False):
    return quantized(Dense(Tensor(array)), scheme, is_table).values().numpy()


def round_in_place(reference, scheme):
    for name, parameter in reference.named_parameters():
        if parameter.ndim == 2 and "wpe" not in name:
            matrix = parameter.T if ".c_" in name else parameter
            is_table = any(part in name for part in ("wte", "embed", "lm_head"))
            matrix.copy_(torch.tensor(rounded(matrix.numpy(), scheme, is_table)))


def torch_perplexity(reference, *windows):
    losses = [reference(x, labels=x).loss * (x.numel() - 1) for x in map(torch.tensor, windows)]
    return float((sum(losses) / sum(len(x[0]) - 1 for x in windows)).exp())


@pytest.mark.parametrize(("scheme", "columns"), [("int8", 64), ("int4", 64), ("int4", 40)])
def test_each_weight_is_within_half_a_step(scheme, columns):
    array = np.random.default_rng(0).normal(size=(5, columns)).astype(np.float32)
    array *= np.float32([[0], [0.01], [1], [30], [1]])
    array[4] = 0.5
    step = np.abs(array).max(1, keepdims=True) / 127
    if (scheme, columns) == ("int4", 64):
        step = np.ptp(array.reshape(5, -1, 32), 2).repeat(32, 1) / 15
    error = np.abs(rounded(array, scheme) - array)
    assert (error <= 0.51 * step).all()
    assert (error > 0.4 * step).any()


def test_a_table_keeps_the_detail_of_a_column_that_varies_little():
    array = np.random.default_rng(0).normal([0, 5, 3], [1, 0.001, 0], (50, 3)).astype(np.float32)
    error = np.abs(rounded(array, "int4", is_table=True) - array)
    assert (error <= np.ptp(array, 0) / 254 + 1e-6).all()


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("maker", ["make_model", "make_llama"])
def test_a_model_computes_with_the_rounded_weights(request, tmp_path, maker, scheme):
    sizes = {"n_embd": 32, "n_head": 2} if maker == "make_model" else {}
    reference = request.getfixturevalue(maker)(**sizes)
    round_in_place(reference, scheme)
    assert_same_logits(Checkpoint(tmp_path).load_model(scheme), reference, [7, 8])


def test_perplexity_counts_each_token_once(make_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK", 4)
    monkeypatch.setattr(perplexity, "WINDOW", 11)
    expected = torch_perplexity(make_llama(), [TOKENS[:11]], [TOKENS[10:21]], [TOKENS[20:]])
    found = perplexity.perplexity(Checkpoint(tmp_path).load_model(), TOKENS)
    assert found == pytest.approx(expected, rel=1e-4)


def test_the_command_reports_the_change(make_llama, run, tokenizer, tmp_path):
    reference, text = make_llama(), "the first line\nand é"
    (tmp_path / "text").write_text(text, "utf-16", newline="\r\n")
    arguments = "--quantize=int4", f"--perplexity-text={tmp_path}/text", "--max-tokens=4", "ab"
    tokens = tokenizer.encode(text).ids
    before = torch_perplexity(reference, [tokens])
    round_in_place(reference, "int4")
    after = torch_perplexity(reference, [tokens])
    found = result(run, *arguments)
    expected = {"before": before, "after": after, "tokens": len(tokens)}
    assert found["perplexity"] == pytest.approx(expected, rel=1e-3)
    assert found["tokens"] == greedy(reference, tokenizer.encode("ab").ids, 4)
    assert f"({after / before - 1:+.1%}) on {len(tokens)} tokens" in run(*arguments)[2]


def test_a_perplexity_is_measured_again_only_if_it_may_differ(make_llama, run, monkeypatch):
    measured = []
    monkeypatch.setattr(perplexity, "perplexity", lambda *x: measured.append(x) or 2.0)

    def measures(scheme):
        measured.clear()
        result(run, "--quantize", scheme, "--max-tokens=1", "ab")
        return bool(measured)

    make_llama()
    assert [measures(x) for x in ("int8", "int8", "int4")] == [True, False, True]
    make_llama()
    assert measures("int8")


@pytest.mark.parametrize(("data", "message"), [(b"a", "too short"), (b"\xe9a", "not valid text")])
def test_a_bad_text_is_one_line(make_llama, run, tmp_path, data, message):
    make_llama()
    (tmp_path / "text").write_bytes(data)
    assert message in failure(run, "--quantize=int8", f"--perplexity-text={tmp_path}/text", "a")
    assert "needs --quantize" in failure(run, f"--perplexity-text={tmp_path}/text", "a")
