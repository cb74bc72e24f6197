"""Files and inputs that are wrong, and external data that is not."""

import numpy as np
import onnx
import pytest
from graphs import noise, parse
from numpy.testing import assert_array_equal

from tinycore import Tensor
from tinycore_onnx import OnnxError, OnnxRunner

ADD = "g (float[n, 300] x) => (float[n, 300] y) { y = Add(x, w) }"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:ab12\nsize 1200\n"


def adds(path):
    x = noise(2, 300)
    assert_array_equal(OnnxRunner(path)({"x": x})["y"].numpy(), x + noise(300))


@pytest.fixture
def path(tmp_path):
    """A model whose weight is in the file `weights` beside it."""
    path = tmp_path / "my modèle" / "model.onnx"
    path.parent.mkdir()
    onnx.save(parse(ADD, w=noise(300)), path, save_as_external_data=True, location="weights")
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def test_all_unsupported_operators_are_in_one_error():
    text = """g (float[2] x, bool c) => (y) {
        a = Unheard(x)
        b = Unheard(a)
        d = com.microsoft.Odd(b)
        e = Relu<novelty=1>(d)
        y = If(c) <
            then_branch = t () => (p) { p = Nested(e) },
            else_branch = f () => (q) { q = local.Own(e) }
        >
    }
    <domain: "local", opset_import: ["": 17]>
    Own (a) => (b) { b = InFunction(a) }"""
    with pytest.raises(OnnxError) as caught:
        OnnxRunner(parse(text))
    assert str(caught.value).endswith(
        "InFunction (1 node), Nested (1 node), Relu with the attribute novelty (1 node), "
        "Unheard (2 nodes), com.microsoft.Odd (1 node)"
    )


def test_a_file_cut_off_anywhere_is_called_truncated():
    model = parse("g (float[3] x) => (float[3] y) { y = Add(x, w) }", w=noise(3))
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(OnnxError, match="is truncated, or is not an ONNX model"):
            OnnxRunner(data[:length])


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"", "is empty"), (POINTER, "Git LFS pointer.*git lfs pull"), (b"<html>", "not an ONNX")],
)
def test_a_file_that_is_no_model_is_named(path, contents, message):
    path.write_bytes(contents)
    with pytest.raises(OnnxError, match=f"model.onnx .*{message}"):
        OnnxRunner(path)


def test_external_data_is_found_from_any_working_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent.parent)
    adds("my modèle/model.onnx")
    (path.parent / "parts").mkdir()
    (path.parent / "weights").rename(path.parent / "parts" / "weights")
    for location in ("parts/weights", "parts\\weights"):
        relocate(path, location)
        adds(path)


def test_a_model_in_a_cache_of_links_loads(path, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, name in enumerate(["model.onnx", "weights"]):
        (snapshot / name).symlink_to((path.parent / name).rename(path.parent / f"blob{number}"))
    adds(snapshot / "model.onnx")


@pytest.mark.parametrize(
    ("contents", "message"),
    [(None, "is missing"), (bytes(70), "is truncated"), (POINTER, "Git LFS")],
)
def test_damaged_external_data_is_named(path, contents, message):
    weights = path.parent / "weights"
    weights.unlink() if contents is None else weights.write_bytes(contents)
    with pytest.raises(OnnxError, match=f"weights .*{message}"):
        OnnxRunner(path)


@pytest.mark.parametrize("way", ["../weights", "..\\weights", "absolute", "link"])
def test_external_data_outside_the_folder_is_not_read(path, tmp_path, way):
    outside = (path.parent / "weights").rename(tmp_path / "weights")
    (path.parent / "link").symlink_to(outside)
    relocate(path, str(outside) if way == "absolute" else way)
    with pytest.raises(OnnxError, match="outside the model's folder"):
        OnnxRunner(path)


def test_external_data_needs_the_path(path):
    with pytest.raises(OnnxError, match="give the model by its path"):
        OnnxRunner(path.read_bytes())


def test_a_tensor_with_too_few_bytes_is_named():
    model = parse(ADD, w=noise(300))
    model.graph.initializer[0].raw_data = bytes(8)
    with pytest.raises(OnnxError, match="the tensor 'w' is damaged"):
        OnnxRunner(model)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"X": noise(1, 300)}, r"takes x: float32\[n, 300\]; it has no input 'X', and 'x' must be"),
        ({}, "'x' must be given"),
        (noise(1, 300), "as a dict with the keys x"),
        ({"x": noise(300)}, r"'x' has the shape \[300\], but the model takes float32\[n, 300\]"),
        ({"x": noise(2, 30)}, r"'x' has the shape \[2, 30\]"),
        ({"x": np.zeros((1, 300))}, "'x' has the dtype float64, .* cast it to float32"),
        ({"x": Tensor.zeros(1, 300, dtype="int32")}, "'x' has the dtype int32"),
        ({"x": [[1], [1, 2]]}, "'x' is not an array of numbers"),
    ],
)
def test_a_wrong_input_is_named_with_what_the_model_takes(inputs, message):
    with pytest.raises(OnnxError, match=message):
        OnnxRunner(parse(ADD, w=noise(300)))(inputs)


def test_python_numbers_take_the_declared_dtype_only_if_it_keeps_them():
    runner = OnnxRunner(parse("g (uint8[2] x) => (uint8[2] y) { y = Add(x, x) }"))
    assert runner({"x": [1, 2]})["y"].tolist() == [2, 4]
    for wrong in ([1, 300], [1, 0.5]):
        with pytest.raises(OnnxError, match="cast it to uint8"):
            runner({"x": wrong})


def test_a_node_that_fails_is_named_with_its_inputs():
    runner = OnnxRunner(parse("g (float[n] a, float[m] b) => (y) { y = Add(a, b) }"))
    with pytest.raises(OnnxError, match=r"Add 'y' of float32\[2\], float32\[3\]: .*broadcast"):
        runner({"a": noise(2), "b": noise(3)})


def test_a_dtype_that_we_lack_is_refused_at_the_load():
    with pytest.raises(OnnxError, match="no dtype STRING, which 'x' has"):
        OnnxRunner(parse("g (string[2] x) => (string[2] y) { y = Identity(x) }"))


def test_a_function_that_calls_itself_is_refused():
    text = """g (x) => (y) { y = local.Again(x) }
    <domain: "local", opset_import: ["local": 1]>
    Again (a) => (b) { b = local.Again(a) }"""
    with pytest.raises(OnnxError, match="Again calls itself"):
        OnnxRunner(parse(text))


def test_a_name_that_nothing_computes_is_reported():
    with pytest.raises(OnnxError, match="uses 'lost' before"):
        OnnxRunner(parse("g () => (y) { y = Relu(lost) }"))({})
