"""The kit passes on right devices, stays small, and is usable from the shell and from pytest."""

import dataclasses
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from model_gpus import TARGETS, ModelDevice, open_model

from tinycore import Context, cli, dtypes
from tinycore.testing import check_device, conformance_test, transformer, transformer_losses
from tinycore.testing.comparison import Tolerance, wrong_places
from tinycore.testing.subject import lend_name

test_the_reference_device = conformance_test("PYTHON", quick=True)
test_the_whole_kit_on_the_reference_device = pytest.mark.slow(conformance_test("PYTHON"))


def failed(results):
    return {x.name: x.detail for x in results if x.status == "failed"}


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_the_gpu_schedule_passes_the_whole_kit(name):
    assert failed(check_device(open_model(name))) == {}


def test_the_quick_kit_is_few_kernels_within_the_limits_of_a_small_target():
    wide = {dtypes.bool, dtypes.int32, dtypes.uint32, dtypes.float32}
    target = dataclasses.replace(TARGETS["small"], dtypes=frozenset(wide), max_buffers=5)
    device, programs = ModelDevice(target), []
    load = device.load
    device.load = lambda program: (programs.append(program), load(program))[1]
    results = {x.name: x for x in check_device(lend_name(device), quick=True)}
    assert failed(results.values()) == {}
    assert (results["ops/64-bit"].status, results["ops/64-bit"].detail) == ("passed", "float64")
    assert results["shared/exchanges"].status == "unsupported"
    assert len({program.source for program in programs}) <= 70


def test_what_a_target_does_not_claim_is_unsupported_and_never_passed():
    results = check_device("PYTHON", only=["shared", "tensor-cores"])
    assert len(results) > 5 and {x.status for x in results} == {"unsupported"}


def test_a_device_that_runs_nothing_passes_nothing_that_computes():
    results = check_device("NULL", quick=True, only=["control", "queue", "jit"])
    assert "passed" not in {x.status for x in results}


def test_the_caller_s_settings_do_not_change_the_checks():
    with Context(NO_GRAD=1, JIT=0, DEV="NULL"):
        assert [x.status for x in check_device("PYTHON", only="perceptron")] == ["passed"]


@pytest.mark.parametrize(
    ("got", "expected", "wrong"),
    [
        (np.nan, np.nan, False),
        (np.nan, 1.0, True),
        (1.0, np.nan, True),
        (1e38, np.inf, True),
        (-np.inf, np.inf, True),
        (-0.0, 0.0, True),
        (1.05, 1.0, False),
        (1.2, 1.0, True),
    ],
)
def test_a_tolerance_forgives_no_wrong_special_value(got, expected, wrong):
    assert wrong_places(np.array([got]), np.array([expected]), Tolerance(0.1, 0.01))[0] == wrong


def test_the_command_prints_a_table_and_exits_with_0(capsys):
    assert cli.main(["check", "python", "--only", "memory/co*,exchanges", "--only", "grid"]) == 0
    table = re.sub(r" +", " ", re.sub(r"[\d.]+ s\b", "T", capsys.readouterr().out))
    assert table.splitlines()[2:] == [
        "memory/copies passed T",
        "control/grid passed T",
        "shared/exchanges unsupported T subgroups",
        "",
        "2 passed, 0 failed, 1 unsupported in T",
    ]


def test_the_command_reports_a_failure_and_exits_with_1(capsys):
    assert cli.main(["check", "NULL", "--quick", "-x", "--only", "control"]) == 1
    output = capsys.readouterr().out
    assert "=== control/arguments" in output and "got 0, expected -123456789" in output
    assert "0 passed, 1 failed" in output


def test_the_list_names_the_checks_and_opens_no_device(capsys):
    assert cli.main(["check", "NOWHERE", "--list", "--only", "models"]) == 0
    assert capsys.readouterr().out.splitlines()[0] == "models/perceptron (quick)"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["PYTHON", "--only", "opps"], "no check matches 'opps'; the levels are memory, ops"),
        (["PYTHON", "--quick", "--only", "fp8"], "no quick check matches 'fp8'"),
        (["NOWHERE"], "no installed plugin offers the device NOWHERE"),
        (["DISK"], "DISK"),
    ],
)
def test_a_wrong_command_line_gets_one_line(capsys, arguments, message):
    assert cli.main(["check", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_pytest_passes_skips_and_fails_as_the_kit_does(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "from tinycore.testing import conformance_test\n"
        "test_kit = conformance_test('PYTHON', 'NULL', only=['grid', 'exchanges'])\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed, 2 skipped" in output and "test_kit[NULL-control/grid]" in output


def test_the_transformer_trains_as_pytorch_s_does():
    weights = [torch.tensor(x, requires_grad=True) for x in transformer.first_weights()]
    optimizer, text = (
        torch.optim.Adam(weights, 0.01, eps=1e-4),
        torch.tensor(transformer.TEXT).long(),
    )
    functions, expected = torch.nn.functional, []
    for _ in range(4):
        letters, places, output, *layers = weights
        x = letters[text[:, :-1]] + places
        for qkv, mix, up, down in (layers[:4], layers[4:]):
            parts = (functions.layer_norm(x, [16]) @ qkv).unflatten(-1, (3, 2, 8))
            seen = functions.scaled_dot_product_attention(
                *parts.permute(2, 0, 3, 1, 4), is_causal=True
            )
            x = x + seen.transpose(1, 2).flatten(2) @ mix
            x = x + (functions.layer_norm(x, [16]) @ up).tanh() @ down
        logits = functions.layer_norm(x, [16]) @ output
        loss = functions.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(transformer_losses("CPU"), expected, rtol=1e-4)
    assert expected[-1] < 0.7 * expected[0]
