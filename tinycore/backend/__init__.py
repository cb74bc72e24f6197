"""All that a back end imports."""

from tinycore.backend.allocators import CachingAllocator
from tinycore.backend.contract import (
    CONTRACT_VERSION,
    Backend,
    Command,
    Compiler,
    Copy,
    Device,
    DeviceError,
    Launch,
    MapsHostMemory,
    Program,
    Region,
    Replay,
    Replays,
    Slot,
    TimesLaunches,
)
from tinycore.backend.device_spec import DeviceSpec
from tinycore.backend.elf import load_elf
from tinycore.backend.fingerprint import source_fingerprint
from tinycore.backend.hooks import hookimpl
from tinycore.backend.llvm import compile_llvm, host_cpu, llvm_version
from tinycore.backend.llvm_renderer import LLVM_OPS, LLVMRenderer, llvm_type
from tinycore.backend.scratch import scratch_layout
from tinycore.codegen.accumulate import accumulate_in_memory
from tinycore.codegen.contraction import (
    Blocking,
    Contraction,
    Packing,
    extent,
    find_contraction,
    own_nodes,
    stage,
)
from tinycore.codegen.lanes import stride_of
from tinycore.codegen.linearize import LinearKernel, Loop
from tinycore.codegen.nest import LoopNest
from tinycore.codegen.splits import Split, buffers_read, pack_right, split_fold
from tinycore.codegen.stages import block_rows, find_stages, row_loops
from tinycore.codegen.winograd import Window, find_window, winograd
from tinycore.ir.dtype import DType, dtypes
from tinycore.ir.graph import toposort
from tinycore.ir.loops import buffer_of, kind_of, ranges_of, size_of
from tinycore.ir.ops import TRANSCENDENTAL, Ops, RangeKind
from tinycore.ir.target import REQUIRED_OPS, Dot, Target, Tile
from tinycore.ir.uop import UOp
from tinycore.options import options
from tinycore.schedule.kernel import Kernel

__all__ = [
    "Backend",
    "Blocking",
    "CONTRACT_VERSION",
    "CachingAllocator",
    "Command",
    "Compiler",
    "Contraction",
    "Copy",
    "DType",
    "Device",
    "DeviceError",
    "DeviceSpec",
    "Dot",
    "Kernel",
    "LLVMRenderer",
    "LLVM_OPS",
    "Launch",
    "LinearKernel",
    "Loop",
    "LoopNest",
    "MapsHostMemory",
    "Ops",
    "Packing",
    "Program",
    "REQUIRED_OPS",
    "RangeKind",
    "Region",
    "Replay",
    "Replays",
    "Slot",
    "Split",
    "TRANSCENDENTAL",
    "Target",
    "Tile",
    "TimesLaunches",
    "UOp",
    "Window",
    "accumulate_in_memory",
    "block_rows",
    "buffer_of",
    "buffers_read",
    "compile_llvm",
    "dtypes",
    "extent",
    "find_contraction",
    "find_stages",
    "find_window",
    "hookimpl",
    "host_cpu",
    "kind_of",
    "llvm_type",
    "llvm_version",
    "load_elf",
    "options",
    "own_nodes",
    "pack_right",
    "ranges_of",
    "row_loops",
    "scratch_layout",
    "size_of",
    "source_fingerprint",
    "split_fold",
    "stage",
    "stride_of",
    "toposort",
    "winograd",
]
