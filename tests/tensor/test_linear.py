import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, check, normal

from tinycore import Context, GlobalCounters, Tensor, Variable, dtypes
from tinycore.ir.graph import toposort
from tinycore.ir.shape import shape_of


@pytest.mark.parametrize(
    "shapes",
    [
        [(3,), (3,)],
        [(2, 3), (3,)],
        [(3,), (2, 3, 4)],
        [(5, 3), (3, 4)],
        [(2, 1, 2, 3), (3, 3, 2)],
        [(2, 1), (1, 3)],
        [(2, 0), (0, 3)],
        [(0, 2), (2, 3)],
    ],
    ids=str,
)
def test_matmul_matches_pytorch(device, shapes):
    check(operator.matmul, None, *shapes)


def test_matmul_has_reflected_and_in_place_forms(device):
    a, b = normal(2, 2), normal(2, 2, seed=1)
    x = Tensor(a)
    assert_same(b.tolist() @ x, b @ a)
    row = x[0]
    x @= Tensor(b)
    assert_same(row, (a @ b)[0])


def test_products_accumulate_in_a_wide_enough_type(device):
    ones, bytes_ = Tensor(np.ones(3000, np.float16)), Tensor([100, 100], dtype=dtypes.int8)
    assert (ones @ ones).item() == 3000
    assert (ones * 300).dot(ones * 300, dtype=dtypes.float32).item() == pytest.approx(2.7e8)
    assert bytes_.dot(bytes_, dtype=dtypes.int32).item() == 20000


def test_linear_matches_pytorch(device):
    check(Tensor.linear, lambda x, w, b: x @ w + b, (2, 3), (3, 4), (4,))
    check(Tensor.linear, operator.mul, (2, 3), (3,))
    assert Tensor.ones(2).linear(Tensor.ones(2, 2), dtype="half").dtype is dtypes.float16


def test_matmul_bias_and_activation_are_one_kernel():
    x, w, b = (Tensor(normal(*shape), device="CPU") for shape in [(8, 8), (8, 8), (8,)])
    before = GlobalCounters.kernel_count
    x.linear(w, b).gelu().realize()
    assert GlobalCounters.kernel_count - before == 1


def test_sequential_applies_in_order(device):
    assert Tensor([1]).sequential([lambda x: x + 1, lambda x: x * 3]).item() == 6


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("ij,jk->ki", [(2, 3), (3, 4)]),
        ("kj, jA", [(2, 3), (3, 4)]),
        ("ii", [(3, 3)]),
        ("iji->ij", [(3, 2, 3)]),
        ("iii,i->i", [(2, 2, 2), (2,)]),
        ("i,j", [(2,), (3,)]),
        (",i->", [(), (3,)]),
        ("...ij,...jk", [(2, 1, 2, 3), (3, 3, 2)]),
        ("i...->i", [(2, 3, 2)]),
        ("ij,ij->j", [(1, 3), (2, 3)]),
        ("ab,cd,bc,d->a", [(2, 3), (4, 2), (3, 4), (2,)]),
        ("ij,jk", [(2, 0), (0, 2)]),
    ],
)
def test_einsum_matches_pytorch(device, formula, shapes):
    check(lambda *x: Tensor.einsum(formula, *x), lambda *x: torch.einsum(formula, *x), *shapes)


def test_einsum_never_spans_more_than_two_operands():
    result = Tensor.einsum("ab,ef,cd,bc,de->af", [Tensor.ones(5, 5) for _ in range(5)])
    assert max(len(shape_of(node)) for node in toposort(result.uop.arg.definition)) == 3


ATTENTION = Tensor.scaled_dot_product_attention, F.scaled_dot_product_attention
QUERY_KEY_VALUE = (2, 3, 4), (2, 5, 4), (2, 5, 2)


@pytest.mark.parametrize(
    "masks", [[], [(3, 5)], [np.tri(3, 5, -1, dtype=bool)]], ids=["none", "float", "bool"]
)
def test_attention_matches_pytorch(device, masks):
    check(*ATTENTION, *QUERY_KEY_VALUE, *masks)


def test_causal_attention_with_shared_heads_matches_pytorch(device):
    ours, theirs = (lambda *x, f=f: f(*x, is_causal=True, enable_gqa=True) for f in ATTENTION)
    check(ours, theirs, (1, 4, 3, 4), (1, 2, 5, 4), (1, 2, 5, 2))


def test_attention_drops_weights_only_in_training(device):
    query, key, value = Tensor.zeros(6, 2), Tensor.zeros(4, 2), Tensor.eye(4)
    Tensor.manual_seed(0)
    for training, expected in [(0, {0.25}), (1, {0, 0.5})]:
        with Context(TRAINING=training):
            weights = query.scaled_dot_product_attention(key, value, dropout_p=0.5)
            assert set(weights.numpy().flat) == expected


def test_attention_and_matmul_take_symbolic_sizes(device):
    arrays = [normal(2, 6, 4, seed=seed) for seed in range(3)]

    def attend(attention, query, key, value, past, count):
        total = past + count
        mask = (key[0, :count, :1] @ key[0, :total, :1].T).tril(past)
        return attention(query[:, :count], key[:, :total], value[:, :total], mask)

    for past, count in [(0, 3), (4, 2)]:
        sizes = Variable("past", 0, 5).bind(past), Variable("count", 1, 6).bind(count)
        ours = attend(ATTENTION[0], *map(Tensor, arrays), *sizes)
        assert_same(ours, attend(ATTENTION[1], *map(torch.tensor, arrays), past, count))
    check(
        lambda *x: attend(ATTENTION[0], *x, *sizes).square().sum(),
        lambda *x: attend(ATTENTION[1], *x, past, count).square().sum(),
        *arrays,
    )


@pytest.mark.parametrize("shape", [(3, 4), (2, 4, 3)])
def test_newton_schulz_applies_its_polynomial_to_the_singular_values(device, shape):
    def through_svd(x):
        left, values, right = torch.linalg.svd(x, full_matrices=False)
        values = values / values.norm(dim=-1, keepdim=True)
        for _ in range(2):
            values = 2 * values - 1.5 * values**3 + 0.5 * values**5
        return left * values[..., None, :] @ right

    check(lambda x: x.newton_schulz(2, (2, -1.5, 0.5)), through_svd, shape, backward=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x @ x, r"\(2, 3\) and \(2, 3\)"),
        (lambda x: x[:, :1] @ x, r"\(2, 1\) and \(2, 3\)"),
        (lambda x: x @ x[0, 0], r"\(2, 3\) and \(\)"),
        (lambda x: x.expand(2, 2, 3) @ x.T.expand(3, 3, 2), r"\(2, 2, 3\) and \(3, 3, 2\)"),
        (lambda x: Tensor.einsum("ij,jk", x, x), r"\(2, 3\) and \(2, 3\)"),
        (lambda x: Tensor.einsum("ij,jk", x), "2 operands"),
        (lambda x: Tensor.einsum("ijk", x), r"\(2, 3\)"),
        (lambda x: Tensor.einsum("ii", x), "two sizes"),
        (lambda x: Tensor.einsum("ij->k", x), "output"),
        (lambda x: Tensor.einsum("i1", x), "letters"),
        (lambda x: x.scaled_dot_product_attention(x.T, x), r"\(2, 3\).*\(3, 2\)"),
        (lambda x: x.scaled_dot_product_attention(x, x, x), r"\(2, 3\).*\(2, 2\)"),
        (lambda x: x.scaled_dot_product_attention(x, x, x, is_causal=True), "not both"),
        (lambda x: x.scaled_dot_product_attention(x, x, enable_gqa=True), "heads"),
        (lambda x: x[0].newton_schulz(1, (1,)), r"\(3,\)"),
    ],
)
def test_bad_products_raise_at_the_call(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(Tensor.ones(2, 3))
