import os

import numpy as np
import pytest
from jobs import launch, results
from programs.shared import numbers

SLOW = pytest.mark.slow


@pytest.fixture(
    scope="module", params=[None, 3, pytest.param(2, marks=SLOW), pytest.param(4, marks=SLOW)]
)
def ranks(request, tmp_path_factory):
    return results(request.param, "collectives.py", tmp_path_factory.mktemp("job"), THREADS=None)


def test_each_rank_knows_its_place(ranks):
    assert [x["ranks"] for x in ranks] == [(i, i, len(ranks)) for i in range(len(ranks))]


def test_collectives_equal_numpy_in_each_replay(ranks):
    for step in range(4):
        arrays = [numbers(rank, step) for rank in range(len(ranks))]
        total, whole = 2 * sum(arrays), (1 + 2 * len(ranks)) * sum(arrays)
        for found, part in zip(ranks, np.array_split(whole, len(ranks), 1)):
            expected = total, part, whole, np.concatenate(arrays), arrays[-1]
            for ours, theirs in zip(found["jitted"][step], expected, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
    assert {x["traces"] for x in ranks} == {2}


@pytest.mark.parametrize("kind", ["float32", "int8", "bool"])
@pytest.mark.parametrize("op", ["sum", "mean", "prod", "max", "min"])
def test_reductions_keep_types_and_nans(ranks, kind, op):
    arrays, found = zip(*(x[kind, op] for x in ranks))
    expected = getattr(np, op)(arrays, 0).astype("float32" if op == "mean" else kind)
    np.testing.assert_allclose(found[0], expected, atol=1e-6, strict=True)
    assert len({x.tobytes() for x in found}) == 1


def test_narrow_floats_are_summed_in_float32(ranks):
    total = {1: 256, 2: 256, 3: 258, 4: 260}[len(ranks)]  # bfloat16 has only even numbers here
    expected = [[total], [256] + [1] * (len(ranks) - 1), [256]]
    assert ranks[-1]["narrow"] == [("dtypes.bfloat16", x) for x in expected]


def test_scalars_and_empty_parts_work(ranks):
    n = len(ranks)
    for rank, found in enumerate(ranks):
        assert found["small"] == [sum(range(n)), n - 1, (0, 2), [] if rank else [n]]


def test_ranks_that_disagree_all_get_an_error_and_can_go_on(ranks):
    last, float32 = len(ranks) - 1, "dtypes.float32 of shape"
    expected = {
        "shape": f"rank 0 has {float32} (5, 7), and rank {last} has {float32} (7, 5)",
        "dtype": f"rank {last} has dtypes.int32",
        "length": f"rank {last} has {float32} (2, 7)",
        "call": f"rank 0 is at all_reduce(max), and rank {last} is at barrier",
        "replay": f"rank {last} has {float32} (7,)",
    }
    for found in ranks:
        for name, message in expected.items():
            assert (
                found[name].startswith("MismatchError") and message in found[name]
                if last
                else name not in found
            )
        assert found["afterwards"] == len(ranks)


def test_bad_requests_name_their_cause(ranks):
    for found in ranks:
        assert found["op"] == "ValueError: op is one of sum, mean, prod, max, min, not 'median'"
        assert found["root"].startswith("ValueError: the root is a rank from 0 to")
        assert found["axis"] == "IndexError: a tensor of shape (5, 7) has no axis 2"
        assert found["type"] == "TypeError: a collective takes a Tensor, not a ndarray"
        assert "FileNotFoundError" in found["path"] and "missing/file" in found["path"]


def test_ranks_start_no_more_threads_than_there_are_cores(ranks):
    cpus, threads = zip(*(x["cores"] for x in ranks))
    allowed = os.sched_getaffinity(0)
    assert sum(threads) <= max(len(allowed), len(ranks))
    if len(ranks) <= len(allowed):
        assert sum(map(len, cpus)) == len(set().union(*cpus))


def test_a_foreign_mpiexec_is_an_error(tmp_path):
    done = launch(None, "collectives.py", tmp_path, OMPI_COMM_WORLD_SIZE="2")
    assert done.returncode and "each rank would run alone" in done.stderr
