import os

import pytest
from jobs import results

from tinycore_mpi.cores import share_of


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ([[0, 4, 1, 5]] * 2, [([0, 4], 2), ([1, 5], 2)]),
        ([[0, 1, 2, 3]] * 3, [([0], 1), ([1], 1), ([2], 1)]),
        ([[0, 1]] * 3, [([0, 1], 1)] * 3),
        ([[0, 1], [2, 3]], [([0, 1], 2), ([2, 3], 2)]),
        ([[0, 1], [2, 3], [0, 1]], [([0], 1), ([2, 3], 2), ([1], 1)]),
        ([[0, 1, 2, 3], [2, 3]], [([0, 1, 2, 3], 2), ([2, 3], 1)]),
    ],
    ids=["even", "uneven", "too few", "bound by mpiexec", "by socket", "overlapping"],
)
def test_ranks_divide_the_cpus_that_they_have_in_common(allowed, expected):
    assert [share_of(allowed, i) for i in range(len(allowed))] == expected


def test_two_ranks_get_cores_of_their_own(tmp_path):
    (first, threads), (second, _) = results(2, "cores.py", tmp_path, THREADS=None)
    assert 1 <= threads <= len(first) == max(len(os.sched_getaffinity(0)) // 2, 1)
    assert first.isdisjoint(second) or len(os.sched_getaffinity(0)) == 1


def test_a_thread_count_that_is_set_is_kept(tmp_path):
    assert results(2, "cores.py", tmp_path, THREADS="3") == [(os.sched_getaffinity(0), 3)] * 2
