"""GGUF files that the `gguf` package wrote, against its dequantization and `transformers`."""

import gc
import io

import gguf
import numpy as np
import pytest
import regex
import sentencepiece
import torch
from checks import assert_same_logits, failure, greedy, result
from gguf_files import save_gguf
from transformers.convert_slow_tokenizer import TikTokenConverter

from tinycore import Context, DeviceError, GlobalCounters, Tensor
from tinycore_models.checkpoint import Checkpoint
from tinycore_models.generation import TextStream
from tinycore_models.gguf import container
from tinycore_models.gguf.formats import FORMATS, OTHER_FORMATS
from tinycore_models.gguf.tokenizer import read_tokenizer
from tinycore_models.perplexity import SAMPLE
from tinycore_models.settings import Settings

Kind = gguf.GGMLQuantizationType
TEXT = "The 12345 théories:\r\n\n  it's   語🙂 DON'T x=3.14\t<|endoftext|> end "


def random_blocks(kind):
    """Rows of any bytes that give weights of a sane size, and those weights."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (40000 // weights + 999, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    blocks = blocks[largest < 100][: 5 * 512 // weights].reshape(5, -1, size)
    return blocks, gguf.dequantize(blocks.reshape(5, -1), kind)


@pytest.mark.parametrize("device", ["PYTHON", "CPU"])
@pytest.mark.parametrize("code", FORMATS, ids=lambda code: FORMATS[code].name)
def test_blocks_give_the_weights_and_products_of_the_gguf_package(code, device):
    blocks, expected = random_blocks(Kind[FORMATS[code].name])
    x = np.random.default_rng(1).normal(size=(3, 512)).astype(np.float32)
    with Context(DEV=device):
        matrix = FORMATS[code].matrix(blocks)
        np.testing.assert_array_equal(matrix.values().numpy(), expected)
        np.testing.assert_array_equal(matrix.rows(Tensor([4, 1])).numpy(), expected[[4, 1]])
        for rows in (x, x[:1]):
            np.testing.assert_allclose(matrix(Tensor(rows)).numpy(), rows @ expected.T, atol=2e-3)


@pytest.mark.parametrize("name", ["BF16", "Q5_0", "Q6_K"])
def test_a_device_that_cannot_map_gets_a_copy(name, monkeypatch):
    def refuse(*arguments, **keywords):
        raise DeviceError("no host memory")

    monkeypatch.setattr(Tensor, "from_blob", refuse)
    blocks, expected = random_blocks(Kind[name])
    np.testing.assert_array_equal(FORMATS[Kind[name]].matrix(blocks).values().numpy(), expected)


def test_the_numbers_of_the_types_are_those_of_the_gguf_package():
    names = {code: kind.name for code, kind in FORMATS.items()} | OTHER_FORMATS
    assert names == {code: Kind(code).name for code in names}


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("maker", ["make_model", "make_llama"])
def test_a_model_gives_the_logits_of_its_stored_weights(request, tokenizer, tmp_path, maker, kind):
    sizes = {"n_embd": 32, "n_head": 2} if maker == "make_model" else {}
    reference = request.getfixturevalue(maker)(**sizes)
    path = save_gguf(tmp_path / "model.gguf", reference, tokenizer, kind)
    for name, parameter in reference.named_parameters():
        if parameter.ndim == 2 and "wpe" not in name:
            matrix = parameter.T if ".c_" in name else parameter
            stored = gguf.quantize(matrix.contiguous().numpy(), Kind[kind])
            matrix.copy_(torch.tensor(gguf.dequantize(stored, Kind[kind])))
    gc.collect()
    before = GlobalCounters.mem_used
    model = Checkpoint(path).load_model()
    assert GlobalCounters.mem_used - before < 100
    gc.collect()  # the mapping must outlive the checkpoint
    assert_same_logits(model, reference, [7, 8])


@pytest.mark.parametrize("kind", ["linear", "llama3"])
def test_scaled_positions_biases_and_tied_heads_match(make_llama, tokenizer, tmp_path, kind):
    rope = {"rope_type": kind, "factor": 8.0, "rope_theta": 100.0}
    if kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope["original_max_position_embeddings"] = 20
    reference = make_llama(rope_parameters=rope, attention_bias=True, tie_word_embeddings=True)
    path = save_gguf(tmp_path / "model.gguf", reference, tokenizer)
    assert_same_logits(Checkpoint(path).load_model(), reference, [17, 18])


@pytest.fixture
def save(make_llama, tokenizer, tmp_path):
    reference = make_llama()

    def save(**keywords):
        return save_gguf(tmp_path / "model.gguf", reference, tokenizer, **keywords)

    save.reference = reference
    return save


def test_the_command_uses_the_template_of_the_file(save, run, tokenizer):
    path = save(change=lambda x: x.add_chat_template("{{ bos_token }}{{ messages[0].content }}>"))
    expected = greedy(save.reference, tokenizer.encode("<|endoftext|>the>").ids, 4)
    assert result(run, f"--model={path}", "--max-tokens=4", "the")["tokens"] == expected


def test_every_kind_of_metadata_is_read(save):
    values = {"uint8": 200, "int8": -3, "uint16": 60000, "int16": -300, "uint32": 1 << 31}
    values |= {"int32": -70000, "uint64": 1 << 63, "int64": -1 << 40, "float32": 0.5}
    values |= {"float64": 0.1, "bool": True, "string": "é", "array": [[1, 2], [3]]}

    def change(writer):
        writer.add_custom_alignment(128)
        for kind, value in values.items():
            getattr(writer, f"add_{kind}")(kind, value)

    metadata, entries = container.read(save(change=change))
    assert {kind: metadata[kind] for kind in values} == values
    stored = entries["output.weight"].blocks.view(np.float32)[..., 0]
    np.testing.assert_array_equal(stored, save.reference.lm_head.weight)


def add_tensor(name, kind):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    return lambda writer: writer.add_tensor(name, np.zeros((2, size), np.uint8), raw_dtype=kind)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.add_string("general.architecture", "mamba"), "architecture 'mamba'"),
        (add_tensor("blk.5.ffn_up.weight", Kind.Q2_K), "ffn_up.weight in the quantization Q2_K"),
        (add_tensor("blk.0.ffn_gate_inp.weight", Kind.F32), "tensor blk.0.ffn_gate_inp.weight"),
        (lambda x: x.add_tokenizer_model("bert"), "tokenizer 'bert'"),
        (lambda x: x.add_tokenizer_pre("tekken"), "pre-tokenizer 'tekken'"),
        (lambda x: x.add_token_merges(["no such"]), "no valid tokenizer"),
        (lambda x: x.add_rope_scaling_type(gguf.RopeScalingType.YARN), "RoPE scaling 'yarn'"),
        (lambda x: x.add_uint16("split.count", 3), "one of several parts"),
        (lambda x: x.kv_data[0].pop("llama.block_count"), "has no llama.block_count"),
        (lambda x: x.add_block_count(3), "no tensor layers.2."),
    ],
)
def test_what_is_not_supported_is_named(save, run, change, message):
    assert message in failure(run, f"--model={save(change=change)}", "a")


def test_a_file_cut_anywhere_is_called_truncated(save):
    path = save()
    data = path.read_bytes()
    for length in [*range(1, 200), *range(200, 8000, 37), len(data) // 2, len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"model\.gguf is truncated"):
            Checkpoint(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"GGUF\1\0\0\0", "version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\3\0\0\0" + b"\xff" * 99, "damaged"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
)
def test_another_kind_of_file_is_one_line(run, tmp_path, data, message):
    (tmp_path / "model.gguf").write_bytes(data)
    assert message in failure(run, f"--model={tmp_path}/model.gguf", "a")
    assert "there is no file" in failure(run, f"--model={tmp_path}/other.gguf", "a")


@pytest.mark.parametrize(
    ("name", "splitting"),
    [("openai-community/gpt2", "gpt-2"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm")],
)
def test_real_tokenizers_come_back_from_the_metadata(make_llama, tmp_path, name, splitting):
    original, model = Checkpoint(name).tokenizer, make_llama()
    model.config.vocab_size = original.get_vocab_size()
    path = save_gguf(tmp_path / "model.gguf", model, original, splitting=splitting)
    found, expected = Checkpoint(path).tokenizer, original.encode(TEXT).ids
    assert found.encode(TEXT).ids == expected
    assert found.decode(expected, skip_special_tokens=False) == TEXT


def tokenizer_of(**metadata):
    return read_tokenizer(Settings({f"tokenizer.ggml.{k}": x for k, x in metadata.items()}))


def test_llama_3_splits_as_transformers_does():
    peer = TikTokenConverter(vocab_file=None)
    found = tokenizer_of(model="gpt2", pre="llama-bpe", tokens=["a", "<s>"], bos_token_id=1)
    words = [span for _, span in found.pre_tokenizer.pre_tokenize_str(TEXT)]
    assert words == [match.span() for match in regex.finditer(peer.pattern, TEXT)]
    assert found.encode("a").ids == [1, 0]


def test_sentence_piece_matches_its_library_and_streams_its_spaces():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=SAMPLE,
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    peer = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    numbers = range(peer.vocab_size())
    found = tokenizer_of(
        model="llama",
        tokens=list(map(peer.id_to_piece, numbers)),
        scores=list(map(peer.get_score, numbers)),
        token_type=[2, 3, 3, *(6 if peer.is_byte(n) else 1 for n in numbers[3:])],
        bos_token_id=1,
    )
    for text in (TEXT, SAMPLE.read_text()):
        tokens = peer.encode(text)
        assert found.encode(text).ids == [1, *tokens]
        for continues in (False, True):
            stream = TextStream(found, continues)
            assert "".join(map(stream.add, tokens)) + stream.finish() == " " * continues + text
