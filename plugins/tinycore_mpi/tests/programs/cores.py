import os

from shared import report

import tinycore_mpi as mpi
from tinycore import Device

report(mpi.rank, (os.sched_getaffinity(0), Device["CPU"].compiler.target.parallelism))
