"""Real models give onnxruntime's results, as they are and in a replay."""

import numpy as np
import onnx
import pytest
from graphs import peer
from onnx_files import MODELS

from tinycore import Tensor, TinyJit
from tinycore_onnx import OnnxRunner

pytestmark = pytest.mark.slow


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "minilm-int8"])
def test_a_real_model(name):
    model = MODELS[name]
    runner, inputs = TinyJit(OnnxRunner(model.path())), model.inputs()
    (expected,) = peer(model.path(), inputs, optimize=True).values()
    for _ in range(3):
        (output,) = runner({key: Tensor(x) for key, x in inputs.items()}).values()
        assert distance(output.numpy(), expected) < (0.04 if model.is_quantised else 1e-5)


def test_the_quantised_minilm_starts_as_in_onnxruntime_and_ends_as_near_the_float_one():
    """Codes that round the other way multiply from layer to layer, so the ends cannot be equal.

    Those of onnxruntime with and without its optimisations are 13% apart.
    """
    model, inputs = onnx.load(MODELS["minilm-int8"].path()), MODELS["minilm"].inputs()
    codes = [x.output[0] for x in model.graph.node if x.op_type == "DynamicQuantizeLinear"][:5]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, codes))
    (exact,), theirs = peer(MODELS["minilm"].path(), inputs).values(), peer(model, inputs)
    runner, last = TinyJit(OnnxRunner(model)), "last_hidden_state"
    for _ in range(3):
        ours = runner({key: Tensor(x) for key, x in inputs.items()})
        for name in codes:
            assert (ours[name].numpy() != theirs[name]).mean() < 0.02
        assert distance(ours[last].numpy(), exact) < 1.1 * distance(theirs[last], exact)
