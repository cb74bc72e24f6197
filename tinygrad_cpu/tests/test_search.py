import dataclasses
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinycore import Context, Device, Tensor, TinyJit
from tinycore.backend import LoopNest
from tinycore.runtime import programs, search

A, B = (np.random.default_rng(0).random(shape, np.float32) for shape in ((70, 301), (301, 90)))
E = np.exp(A)
CASES = [
    (lambda a, b: a @ b, A @ B),
    (lambda a, b: b.T @ a.T, B.T @ A.T),
    (lambda a, b: a[0] @ b, A[0] @ B),
    (lambda a, b: a @ b[:, 0].contiguous(), A @ B[:, 0]),
    (lambda a, b: a.T + 1, A.T + 1),
    (lambda a, b: a.softmax() @ b, E / E.sum(1, keepdims=True) @ B),
]


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path):
    with Context(DEV="CPU", TINYCORE_CACHE=tmp_path):
        yield
    programs._loaded.clear()


@pytest.mark.parametrize("seed", range(4))
def test_every_offered_choice_gives_the_right_result(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(LoopNest, "choose", lambda self, name, *options: rng.choice(options))
    with Context(DEV=f"CPU:{10 + seed}"):
        for function, expected in CASES:
            assert_allclose(function(Tensor(A), Tensor(B)).numpy(), expected, 1e-5)


def test_a_search_tries_several_programs_and_is_remembered_on_disk(monkeypatch):
    built, compile_kernel = [], programs.compile_kernel
    monkeypatch.setattr(
        programs, "compile_kernel", lambda *a: built.append(a) or compile_kernel(*a)
    )
    with Context(BEAM=1):
        assert_allclose((Tensor(A) @ Tensor(B)).numpy(), A @ B, 1e-5)
        count = len(built)
        with Context(DEV="CPU:20"):
            assert_allclose((Tensor(A) @ Tensor(B)).numpy(), A @ B, 1e-5)
    assert len(built) == count > 5


def test_jitbeam_searches_only_what_is_replayed(monkeypatch):
    searched = []
    monkeypatch.setattr(
        programs,
        "beam_search",
        lambda kernel, *rest: searched.append(kernel) or search.beam_search(kernel, *rest),
    )
    jitted = TinyJit(lambda a: (a * 3).sum(1))
    with Context(JITBEAM=1):
        for searches in (0, 1, 1):
            assert_allclose(jitted(Tensor(A)).numpy(), (A * 3).sum(1), 1e-5)
            assert len(searched) == searches


def test_a_faster_candidate_with_a_wrong_result_is_rejected(monkeypatch):
    compile_kernel, compiler = programs.compile_kernel, Device["CPU"].compiler

    def sabotaged(kernel, _, choices=None):
        program = compile_kernel(kernel, compiler, choices)
        if not choices:
            return program
        source = f"; {choices}\ndefine void @kernel() {{ ret void }}"
        return dataclasses.replace(program, source=source, binary=compiler.compile(source))

    monkeypatch.setattr(programs, "compile_kernel", sabotaged)
    with Context(BEAM=2):
        assert_allclose((Tensor(A) @ Tensor(B) + 2).numpy(), A @ B + 2, 1e-5)
