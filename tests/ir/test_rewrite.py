"""Patterns, sets of rules, the rewrite engine and the walks under it."""

import weakref

import pytest

from tinycore.ir.dtype import dtypes, index
from tinycore.ir.graph import analysis, rebuild, substitute, toposort
from tinycore.ir.ops import Ops
from tinycore.ir.pattern import PatternMatcher, UPat
from tinycore.ir.rewrite import RewriteLoopError, graph_rewrite
from tinycore.ir.text import from_text, to_text
from tinycore.ir.uop import UOp, Variable, const

A, B = Variable("a", 0, 9), Variable("b", 0, 9)
PLUS_ZERO = UPat(Ops.ADD, src=(UPat.var("x"), UPat.const(0)))


def test_a_pattern_checks_op_dtype_arg_and_sources():
    assert PLUS_ZERO.match(A + 0, {}) == [{"x": A}]
    assert not any(PLUS_ZERO.match(node, {}) for node in (A - 0, A + 1, 0 + A, A + B))
    assert not UPat(Ops.ADD, src=(UPat(),)).match(A + 0, {})
    assert not UPat(dtype=dtypes.int32).match(A, {})
    assert UPat(dtype=dtypes.int32).match(const(1, dtypes.int32.vec(4)), {})


def test_a_name_used_twice_is_one_node():
    twice = UPat(Ops.SUB, src=(UPat.var("x"), UPat.var("x")))
    assert twice.match(A - A, {}) and not twice.match(A - B, {})


def test_either_order_is_tried_again_when_a_later_source_does_not_fit():
    product = UPat(Ops.MUL, src=(UPat.var("x"), UPat.var("y")), either_order=True)
    assert UPat(Ops.SUB, src=(product, UPat.var("x"))).match(A * B - B, {}) == [{"x": B, "y": A}]


def test_only_the_rules_for_a_nodes_op_are_tried():
    class Unreachable(UPat):
        def match(self, node, bound):
            raise AssertionError("tried a rule for another op")

    matcher = PatternMatcher([(Unreachable(Ops.MUL), lambda: B), (PLUS_ZERO, lambda x: x)])
    assert matcher.rewrite(A + 0) is A


def test_rules_are_tried_in_order_until_one_accepts():
    declining = PatternMatcher([(UPat(), lambda: None), (UPat(Ops.ADD, name="x"), lambda x: x)])
    accepting = PatternMatcher([(UPat(), lambda ctx: ctx), (UPat(Ops.ADD), lambda: A)])
    assert declining.rewrite(A + 1) is None
    assert (declining + accepting).rewrite(A + 1, B) is B


def test_what_a_rule_makes_is_rewritten_too():
    matcher = PatternMatcher(
        [(PLUS_ZERO, lambda x: x), (UPat(Ops.NEG, src=(UPat.var("x"),)), lambda x: (x + 0) * B)]
    )
    assert graph_rewrite(-(A + 0) + 0, matcher, name="test") is A * B


def test_a_shared_node_is_visited_once_and_a_remembered_one_never_again():
    seen = []
    matcher = PatternMatcher([(UPat(name="x"), lambda x: seen.append(x))])
    root = A
    for _ in range(100):
        root = root + root
    graph_rewrite(root, matcher, name="test", remember=True)
    assert len(seen) == 101
    graph_rewrite(-root, matcher, name="test", remember=True)
    assert len(seen) == 102


def swap_operands(x):
    return x.with_src(x.src[::-1])


def count_upward(x):
    return A + (x.src[1].arg + 1)


def wrap_again(x):
    return -x


@pytest.mark.parametrize("rule", [swap_operands, count_upward, wrap_again])
def test_an_endless_rewrite_names_itself_and_its_rule(rule):
    with pytest.raises(RewriteLoopError, match=f"'restless' never ends.*{rule.__name__}"):
        graph_rewrite(A + 1, PatternMatcher([(UPat(Ops.ADD, name="x"), rule)]), name="restless")


def test_toposort_puts_each_node_once_after_its_sources():
    shared = A + B
    assert toposort(shared * -shared) == [A, B, shared, -shared, shared * -shared]


def test_substitutions_happen_all_at_once():
    assert substitute(A - B, {A: B, B: A + 1}) is B - (A + 1)


def test_depth_is_no_limit():
    @analysis()
    def depth(node):
        return 1 + max(map(depth, node.src), default=0)

    leaf = root = Variable("deep", 0, 1)
    for _ in range(100_000):
        root = root + 0
    assert depth(root) == 100_001
    assert graph_rewrite(root, PatternMatcher([(PLUS_ZERO, lambda x: x)]), name="test") is leaf
    assert toposort(substitute(root, {leaf: A}))[0] is A
    assert rebuild(root, UOp.with_src) is root
    assert from_text(to_text(root)) is root
    assert len(repr(root)) < 200 and root.dtype is index
    watcher = weakref.ref(leaf)
    del root, leaf
    assert watcher() is None
