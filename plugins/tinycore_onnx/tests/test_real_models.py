"""Real models give onnxruntime's results, as they are and in a replay."""

import numpy as np
import pytest
from graphs import peer
from onnx_files import MODELS

from tinycore import Tensor, TinyJit
from tinycore_onnx import OnnxRunner

pytestmark = pytest.mark.slow


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model(name):
    model = MODELS[name]
    runner, inputs = TinyJit(OnnxRunner(model.path())), model.inputs()
    (expected,) = peer(model.path(), inputs, optimize=True).values()
    for _ in range(3):
        (output,) = runner({key: Tensor(x) for key, x in inputs.items()}).values()
        assert distance(output.numpy(), expected) < (0.04 if model.is_quantised else 1e-5)


def test_the_quantised_minilm_is_as_near_the_float_one_as_in_onnxruntime():
    path, inputs = MODELS["minilm-int8"].path(), MODELS["minilm"].inputs()
    (exact,), (theirs,) = (peer(x, inputs).values() for x in (MODELS["minilm"].path(), path))
    (ours,) = OnnxRunner(path)(inputs).values()
    assert distance(ours.numpy(), exact) < 1.05 * distance(theirs, exact)
