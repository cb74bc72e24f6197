import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinycore import Tensor, TinyJit

pytestmark = pytest.mark.usefixtures("device")
A = np.arange(19 * 23, dtype=np.float32).reshape(19, 23) % 7
B = np.arange(23 * 31, dtype=np.float32).reshape(23, 31) % 5


def matmul(out, a, b):
    i, j, k = out.range(0), out.range(1), a.range(1)
    return out.store((i, j), a.fold("sum", a[i, k] * b[k, j], k), i, j)


def product(a, b):
    def gradients(grad, out, a, b):
        return None, grad @ b.T, a.T @ grad

    return Tensor.empty(19, 31).custom_kernel(a, b, fxn=matmul, grad_fxn=gradients)[0]


def test_a_custom_matmul_joins_lazy_graphs_and_replays():
    jitted = TinyJit(lambda a, b: product(a + 1, b.T.contiguous().T) * 2)
    for i in range(4):
        assert_array_equal(jitted(Tensor(A + i), Tensor(B)).numpy(), (A + i + 1) @ B * 2)


def test_the_given_gradient_is_used():
    a, b = Tensor(A, requires_grad=True), Tensor(B, requires_grad=True)
    product(a, b).sum().backward()
    assert_allclose(a.grad.numpy(), np.ones((19, 31)) @ B.T)
    assert_allclose(b.grad.numpy(), A.T @ np.ones((19, 31)))


def test_loads_see_old_values_and_accesses_outside_the_shape_are_harmless():
    def shift(x):
        i = x.range(0)
        return x.store(i + 2, x[i - 1] + 10, i)

    x = Tensor([1, 2, 3, 4, 5])
    assert x.custom_kernel(fxn=shift)[0].tolist() == [1, 2, 10, 11, 12]
    assert x.tolist() == [1, 2, 3, 4, 5]


def test_two_folds_can_share_a_range():
    def spread(out, a):
        i, k = a.range(0), a.range(1)
        return out.store(i, a.fold("max", a[i, k], k) + a.fold("sum", a[i, k], k), i)

    result = Tensor.empty(19).custom_kernel(Tensor(A), fxn=spread)[0]
    assert_array_equal(result.numpy(), A.max(1) + A.sum(1))


def test_a_malformed_kernel_is_an_error_at_the_call():
    x = Tensor([1.0, 2.0])
    with pytest.raises(TypeError, match="one `store`"):
        x.custom_kernel(fxn=lambda x: x[0])
    with pytest.raises(IndexError, match=r"2 indexes .* \(2,\)"):
        x.custom_kernel(fxn=lambda x: x.store((0, 0), 1.0))
    with pytest.raises(Exception, match="custom kernel"):
        x.custom_kernel(fxn=lambda x: x.store(x.range(0), 1.0))
