"""ONNX's own tests, through the back-end interface and with their own tolerances."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests
from onnx.backend.test.runner import Runner

from tinycore_onnx import backend
from tinycore_onnx.values import DTYPES

# By the operator under which the README lists them.
FAILING = {
    "Adagrad": "adagrad",
    "Adam": "adam",
    "Attention": "attention_4d_causal_fp16",
    "AveragePool": "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "Bernoulli": "bernoulli",
    "DFT": "dft_inverse",
    "DequantizePacked": "dequantizepacked",
    "Dropout": "training_dropout(?!_zero)",
    "ImageDecoder": "image_decoder",
    "LogSoftmax": "logsoftmax_small_log_probability.*expanded",
    "Momentum": "(nesterov_)?momentum",
    "Scan": "scan_sum$",
    "TfIdfVectorizer": "tfidfvectorizer",
    "TreeEnsemble": "ai_onnx_ml_tree_ensemble",
}


def has_our_types(case, containers=False):
    def is_ours(declared):
        kind = declared.WhichOneof("value")
        if containers and kind in ("sequence_type", "optional_type"):
            return is_ours(getattr(declared, kind).elem_type)
        return kind == "tensor_type" and declared.tensor_type.elem_type in DTYPES

    return all(is_ours(x.type) for x in [*case.model.graph.input, *case.model.graph.output])


def should_pass(case):
    return not any(re.match(f"test_{pattern}", case.name) for pattern in FAILING.values())


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [x for x in load_model_tests(kind="node") if has_our_types(x, containers=True)]


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def assert_same(outputs, expected, case):
    assert len(outputs) == len(expected)
    for ours, theirs in zip(outputs, expected):
        if isinstance(theirs, list):
            assert_same(ours, theirs, case)
        elif theirs is None:
            assert ours is None
        else:
            Runner.assert_similar_outputs([theirs], [ours], case.rtol, case.atol)


def failures(cases):
    found = {}
    for case in cases:
        try:
            prepared = backend.prepare(case.model)
            for inputs, expected in case.data_sets:
                assert_same(prepared.run(arrays(inputs)), arrays(expected), case)
        except Exception as error:
            found[case.name] = error
    return found


def test_a_node_test_of_each_operator_passes(cases):
    single = [x for x in cases if should_pass(x) and len(x.model.graph.node) == 1]
    sample = {x.model.graph.node[0].op_type: x for x in single}
    assert len(sample) > 180
    assert failures(sample.values()) == {}


@pytest.mark.slow
def test_all_node_tests_pass_but_those_that_the_readme_lists(cases):
    failed = failures(cases)
    assert {x.name: failed[x.name] for x in cases if should_pass(x) and x.name in failed} == {}
    counted = [x.name for x in cases if has_our_types(x)]
    passed = sum(name not in failed for name in counted)
    print(f"{passed} of {len(counted)}; with sequences, {len(cases) - len(failed)} of {len(cases)}")
    assert passed >= 0.9 * len(counted)
    readme = (Path(__file__).parent.parent / "README.md").read_text()
    for operator, pattern in FAILING.items():
        assert f"`{operator}`" in readme
        assert any(re.match(f"test_{pattern}", name) for name in failed), f"{operator} passes"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bvlc_alexnet", "inception_v1", "shufflenet", "squeezenet"])
def test_the_architectures_of_the_old_model_zoo_run(name):
    model = onnx.load(f"{DATA_DIR}/light/light_{name}.onnx")
    expected = numpy_helper.to_array(onnx.load_tensor(f"{DATA_DIR}/light/light_{name}_output_0.pb"))
    image = np.linspace(0, 1, 3 * 224 * 224, False, dtype=np.float32).reshape(1, 3, 224, 224)
    np.testing.assert_allclose(backend.run_model(model, image)[0], expected, 1e-3, strict=True)
