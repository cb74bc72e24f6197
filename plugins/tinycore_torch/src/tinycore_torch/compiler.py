"""The function that Dynamo calls. AOTAutograd turns its graph into a forward and a backward one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from tinycore_torch.operators import LOWERINGS
from tinycore_torch.program import program_of

aten = torch.ops.aten
_MOST_SHAPES = 64
_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """PyTorch draws the mask, as eager mode would. It needs no data, so it splits no stage."""
    if train is False or not 0 < p < 1:
        return NotImplemented
    order = x.dim_order()  # eager mode draws in the order of memory
    blank = torch.empty([x.shape[axis] for axis in order], dtype=torch.bool, device=x.device)
    mask = aten.bernoulli.p(blank, 1 - p).permute([order.index(i) for i in range(x.ndim)])
    return aten.native_dropout_backward(x, mask, 1 / (1 - p)), mask


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, for the operators that have no lowering. None may change a random draw."""
    table = {
        operator: function
        for operator, function in core_aten_decompositions().items()
        if operator not in LOWERINGS and torch.Tag.nondeterministic_seeded not in operator.tags
    }
    return table | {aten.native_dropout.default: _dropout}


def _is_dynamic(module: GraphModule) -> bool:
    """Whether its sizes vary, and all follow from those of its inputs."""
    examples = tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    traced = [x for x in examples if isinstance(x, _TRACED)]
    return bool(free_symbols(traced)) and not free_unbacked_symbols(traced)


def _specialized(module: GraphModule, key: tuple[Any, ...]) -> Callable[..., Any]:
    """A function of the tensors alone. `key` has each input's number, or its sizes and strides."""
    nodes = module.graph.find_nodes(op="placeholder")

    def with_numbers(*tensors: torch.Tensor) -> Any:
        rest = iter(tensors)
        return module(*[next(rest) if isinstance(x, tuple) else x for x in key])

    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        examples = [
            torch.empty_strided(*x, dtype=node.meta["val"].dtype, device=node.meta["val"].device)
            for node, x in zip(nodes, key)
            if isinstance(x, tuple)
        ]
        fixed = make_fx(with_numbers, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
    return program_of(fixed)


def _compile(module: GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
    for_sizes = functools.lru_cache(_MOST_SHAPES)(functools.partial(_specialized, module))
    program = None if _is_dynamic(module) else program_of(module)

    def run(inputs: list[Any]) -> Any:
        if program is not None:
            return program(*inputs)
        key = [(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in inputs]
        return for_sizes(tuple(key))(*[x for x in inputs if isinstance(x, torch.Tensor)])

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def backend(module: GraphModule, examples: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """What `torch.compile` calls for `backend="tinycore"`."""
    if settings:
        raise TypeError(f"the tinycore back end takes no mode or options, but got {settings}")
    return aot_autograd(
        fw_compiler=_compile,
        decompositions=_decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )(module, examples)
