"""Compares a compiled function with the same function in eager PyTorch."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tinycore import GlobalCounters


def compiled(function, **settings):
    return torch.compile(function, backend="tinycore", **{"fullgraph": True, **settings})


def _results(function, inputs):
    """What it returns, and the gradients of a random weighting of that."""
    torch.manual_seed(1)
    results = function(*inputs)
    tracked = [x for x in tree_leaves(results) if x.requires_grad]
    if not tracked:
        return results, ()
    weights = [torch.randn(x.shape, dtype=x.dtype) for x in tracked]
    leaves = [x for x in inputs if x.requires_grad]
    return results, torch.autograd.grad(tracked, leaves, weights, allow_unused=True)


def assert_as_eager(function, *inputs, **tolerances):
    GlobalCounters.reset()
    ours, our_gradients = _results(compiled(function), inputs)
    assert GlobalCounters.kernel_count
    theirs, their_gradients = _results(function, inputs)
    assert_close(ours, theirs, equal_nan=True, **tolerances)
    assert_close(our_gradients, their_gradients, equal_nan=True, **tolerances)
