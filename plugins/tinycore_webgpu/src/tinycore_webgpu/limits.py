"""What an adapter allows, and the Target that follows from it."""

from __future__ import annotations

from dataclasses import dataclass

from tinycore.backend import REQUIRED_OPS, Ops, Target, dtypes

LLVMPIPE_LOOP_STEPS = 65535  # LP_MAX_TGSI_LOOP_ITERATIONS, in Mesa's lp_bld_limits.h


@dataclass(frozen=True)
class Limits:
    """The defaults are what the WebGPU specification promises of every adapter."""

    storage_buffers: int = 8
    binding_bytes: int = 128 << 20
    binding_alignment: int = 256
    workgroup: int = 256
    shared_bytes: int = 16 << 10
    grid: int = 65535
    loop_steps: int | None = None
    """Where the driver ends all loops of a work item after this many steps in total."""

    def target(self) -> Target:
        """Only standard WGSL. Its own transcendentals are too coarse, so the core supplies them."""
        # The other bindings are for buffers that need several, and for the loop alarm.
        buffers = max(
            self.storage_buffers // 2, min(self.storage_buffers, 8) - bool(self.loop_steps)
        )
        return Target(
            "wgsl",
            REQUIRED_OPS | {Ops.MULADD},
            frozenset({dtypes.bool, dtypes.int32, dtypes.uint32, dtypes.float32}),
            flushes_subnormals=True,
            division_ulps=4.5,  # DIV is within 2.5, and SQRT divides by an inverse root within 2
            index_bits=32,
            parallelism=32,  # WebGPU does not tell
            max_grid=(self.grid,) * 3,
            max_workgroup=self.workgroup,
            shared_bytes=self.shared_bytes,
            access_bytes=16,
            max_buffers=buffers,
            features=(repr(self),),
        )
