"""Chooses the loop transforms of a kernel."""

from __future__ import annotations

from tinycore.backend import LoopNest, Ops, Target, find_contraction, toposort
from tinygrad_cpu.compiler.contractions import schedule_contraction, worth_staging
from tinygrad_cpu.compiler.costs import Profile
from tinygrad_cpu.compiler.loops import schedule_loops
from tinygrad_cpu.compiler.threads import share_out, work_items


def schedule_kernel(nest: LoopNest, target: Target) -> None:
    root = nest.graph
    if any(node.op is Ops.SCRATCH for node in toposort(root)):
        # Each row has tables of its own, so rows can be threads but not lanes.
        profile = Profile(root, target)
        share_out(nest, profile.outputs, work_items(profile.cycles(None), target))
    elif (found := find_contraction(root)) is not None and worth_staging(found, target):
        schedule_contraction(nest, found, target, target.parallelism)
    else:
        schedule_loops(nest, root, target, threaded=True)
