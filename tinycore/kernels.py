"""The parts of a hand-written kernel, for `Tensor.custom_kernel`."""

from tinycore.codegen.lanes import pack, unpack
from tinycore.ir.graph import substitute
from tinycore.ir.loops import (
    after,
    barrier,
    end,
    fold,
    group,
    load,
    scratch,
    shared,
    store,
)
from tinycore.ir.ops import Ops, RangeKind
from tinycore.ir.uop import UOp, alu, const
from tinycore.tensor.custom import KernelTensor, make_range

__all__ = [
    "KernelTensor",
    "Ops",
    "RangeKind",
    "UOp",
    "after",
    "alu",
    "barrier",
    "const",
    "end",
    "fold",
    "group",
    "load",
    "make_range",
    "pack",
    "scratch",
    "shared",
    "store",
    "substitute",
    "unpack",
]
