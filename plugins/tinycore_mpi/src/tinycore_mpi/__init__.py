"""Collectives and data-parallel training over MPI. Importing it joins the job."""

from tinycore_mpi.checkpoint import save
from tinycore_mpi.collectives import all_gather, all_reduce, barrier, broadcast, reduce_scatter
from tinycore_mpi.cores import take_share_of_cores
from tinycore_mpi.data_parallel import DataParallel
from tinycore_mpi.failures import end_together
from tinycore_mpi.sharded_optimizer import ShardedOptimizer
from tinycore_mpi.world import MismatchError, local_rank, rank, size

__all__ = [
    "DataParallel",
    "MismatchError",
    "ShardedOptimizer",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "local_rank",
    "rank",
    "reduce_scatter",
    "save",
    "size",
]

if size > 1:
    end_together()
    take_share_of_cores()
