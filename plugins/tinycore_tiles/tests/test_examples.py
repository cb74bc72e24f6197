"""One source gives NumPy's results on every kind of target."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinycore import Context, Tensor, TinyJit
from tinycore_tiles import examples
from tinycore_tiles.examples.attention import attention
from tinycore_tiles.examples.matmul import matmul


def normal(*shape, dtype):
    return (
        np.random.default_rng(sum(shape)).standard_normal(shape) * (1 + 20 * (dtype == "i1"))
    ).astype(dtype)


@pytest.mark.parametrize(
    "dtype, m, n, k", [("f2", 70, 75, 83), ("f4", 33, 20, 300), ("i1", 64, 32, 128)]
)
def test_matmul(device, dtype, m, n, k):
    a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype)
    assert_allclose(matmul(Tensor(a), Tensor(b)).numpy(), a.astype("f8") @ b, 1e-5, 1e-4)


@pytest.mark.parametrize("causal, queries, length", [(True, 70, 70), (False, 9, 300)])
def test_flash_attention(device, causal, queries, length):
    q, k, v = normal(2, queries, 24, dtype="f2"), *normal(2, 2, length, 24, dtype="f2")
    scores = q.astype("f8") @ k.swapaxes(1, 2) / 24**0.5
    weights = np.exp(scores) * (np.tri(queries, length) if causal else 1)
    expected = weights / weights.sum(2, keepdims=True) @ v
    assert_allclose(attention(*map(Tensor, (q, k, v)), causal).numpy(), expected, atol=4e-3)


@pytest.mark.parametrize(
    "target, instruction",
    [("NV::sm_80", "HMMA"), ("AMD::gfx1100", "v_wmma_f32"), ("AMD::gfx942", "v_mfma_f32")],
)
def test_the_matrix_instruction_is_in_the_disassembly(target, instruction, capsys):
    with Context(DEV=f"NULL+{target}"):
        x = Tensor.empty(1, 64, 32, dtype="half").realize()
        for make in (lambda: matmul(x[0], x[0].T), lambda: attention(x, x, x)):
            with Context(DEBUG=4):
                make().realize()
            assert instruction in capsys.readouterr().err


def test_a_kernel_replays_with_new_inputs():
    step = TinyJit(lambda a: matmul(a, a.T) + 1)
    for seed in range(4):
        a = normal(5 + seed, 7, dtype="f4")[:5]
        assert_allclose(step(Tensor(a)).numpy(), a @ a.T + 1, 1e-5, 1e-5)


def test_the_examples_are_short():
    lengths = [len(x.read_text().splitlines()) for x in Path(examples.__file__).parent.glob("*.py")]
    assert len(lengths) == 3 and max(lengths) < 60


def test_the_readme_runs():
    text = (Path(__file__).parents[1] / "README.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", text, re.S)
    exec(code, {})
