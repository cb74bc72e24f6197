import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tinycore import Tensor, TinyJit, dtypes


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype(np.float32)


def awkward_matrices():
    """A batch of 6 by 5: ordinary, of low rank, with equal singular values, huge and tiny."""
    plain = normal(6, 5)
    return np.stack(
        [
            plain,
            plain[:, :2] @ plain[:2],
            np.ones((6, 5)),
            np.zeros((6, 5)),
            np.eye(6, 5),
            np.linalg.qr(plain)[0],
            plain * [1, 0, 1, 0, 1],
            plain * [1e-12, 1, 1e-3, 1e-9, 1e-6],
            plain * 1e30,
            plain * 1e-30,
        ]
    ).astype(np.float32)


def assert_orthonormal_columns(x):
    assert_allclose(x.mT @ x, np.broadcast_to(np.eye(x.shape[-1]), (x.mT @ x).shape), atol=1e-5)


def assert_near(found, expected, matrices):
    """Within rounding errors of each matrix's largest element."""
    scale = np.abs(matrices).max((-2, -1), keepdims=True, initial=1e-35)
    assert_allclose(found / scale, expected / scale, atol=2e-5)


def assert_is_svd(matrices, full, device):
    u, s, vh = (x.numpy() for x in Tensor(matrices, device).svd(full))
    expected = np.linalg.svd(matrices.astype(np.float64), full)
    assert [x.shape for x in (u, s, vh)] == [x.shape for x in expected]
    assert_near(s[..., None, :], expected.S[..., None, :], matrices)
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    assert_orthonormal_columns(u)
    assert_orthonormal_columns(vh.mT)
    rank = s.shape[-1]
    assert_near(u[..., :rank] * s[..., None, :] @ vh[..., :rank, :], matrices, matrices)


@pytest.mark.parametrize("shape", [(4, 3), (2, 4), (2, 3, 3), (1, 1), (3, 0), (0, 2), (0, 2, 2)])
def test_qr_is_pytorchs_complete_one(device, shape):
    x = normal(*shape)
    for found, expected in zip(Tensor(x).qr(), torch.linalg.qr(torch.tensor(x), "complete")):
        assert_allclose(found.numpy(), expected.numpy(), atol=1e-5, strict=True)


def test_qr_holds_at_any_rank_and_scale():
    matrices = awkward_matrices()
    q, r = (x.numpy() for x in Tensor(matrices, "CPU").qr())
    assert_orthonormal_columns(q)
    assert_array_equal(r, np.triu(r))
    assert_near(q @ r, matrices, matrices)


def test_svd_of_a_small_matrix(device):
    assert_is_svd(normal(3, 2), True, device)


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize("wide", [False, True])
def test_svd_holds_at_any_rank_and_scale(wide, full):
    assert_is_svd(awkward_matrices().mT if wide else awkward_matrices(), full, "CPU")


@pytest.mark.parametrize("shape", [(3, 1), (3, 0), (0, 3), (0, 2, 2), (24, 24)])
def test_svd_of_thin_empty_and_larger_matrices(shape):
    assert_is_svd(normal(*shape), True, "CPU")


def test_svd_replays():
    values = TinyJit(lambda x: x.svd()[1])
    for x in normal(4, 3, 2):
        assert_allclose(values(Tensor(x, "CPU")).numpy(), np.linalg.svdvals(x), rtol=1e-5)


def test_qr_has_pytorchs_gradient():
    x, weights = normal(2, 3, 4).astype(np.float64)
    ours, theirs = Tensor(x, "CPU", requires_grad=True), torch.tensor(x, requires_grad=True)
    q, r = ours.qr()
    (q.exp().sum() + (r * weights).sum()).backward()
    q, r = torch.linalg.qr(theirs)
    (q.exp().sum() + (r * torch.tensor(weights)).sum()).backward()
    assert_allclose(ours.grad.numpy(), theirs.grad.numpy(), atol=1e-9)


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_svd_has_pytorchs_gradients(order):
    def loss(u, s, vh):
        return ((u @ vh).exp()).sum() + (s * s * s).sum() + (u * u)[0, 0] + (vh * vh)[1, 0]

    x = normal(3, 2).astype(np.float64)
    ours, theirs = Tensor(x, "CPU", requires_grad=True), torch.tensor(x, requires_grad=True)
    found, expected = loss(*ours.svd(False)), loss(*torch.linalg.svd(theirs, False))
    for _ in range(order):
        (found,) = found.square().sum().gradient(ours)
        (expected,) = torch.autograd.grad(expected.square().sum(), theirs, create_graph=True)
    assert_allclose(found.numpy(), expected.detach().numpy(), rtol=1e-8)


def test_results_are_floats_and_alias_nothing():
    assert {x.dtype for x in Tensor([[1, 2]]).qr()} == {dtypes.float32}
    assert {x.dtype for x in Tensor([[1, 2]], dtype="half").svd()} == {dtypes.float16}
    basis = Tensor([[1.0, 2.0]]).qr()[0]
    basis[0, 0] = 5
    assert basis.tolist() == [[5]]
    for method in (Tensor.qr, Tensor.svd):
        with pytest.raises(RuntimeError, match=r"matrix.*\(3,\)"):
            method(Tensor.ones(3))
