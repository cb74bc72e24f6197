import errno
import os
import pickle
import subprocess
import sys
import tracemalloc
from multiprocessing import shared_memory

import numpy as np
import pytest

from tinycore import GlobalCounters, Tensor, TinyJit, dtypes

pytestmark = pytest.mark.usefixtures("device")
GRID = np.arange(24, dtype=np.int32).reshape(2, 3, 4)


@pytest.fixture
def path(tmp_path):
    GRID.tofile(path := tmp_path / "Da:ta é")
    return path


def grid_in(path):
    return Tensor.empty(GRID.shape, dtype=dtypes.int32, device=f"disk:{path}")


def ints(path):
    return np.fromfile(path, np.int32).tolist()


def test_empty_creates_and_grows_a_file_but_never_cuts_it(tmp_path):
    path = tmp_path / "new"
    Tensor.empty(2, dtype=dtypes.int32, device=f"disk:{path}").assign([5, 6])
    assert Tensor.empty(3, dtype=dtypes.int32, device=f"DISK:{path}").tolist() == [5, 6, 0]
    assert Tensor.empty(1, dtype=dtypes.int32, device=f"disk:{path}").tolist() == [5]
    assert Tensor.empty(0, device=f"disk:{path}").tolist() == []
    assert ints(path) == [5, 6, 0]


def test_a_path_gives_the_bytes_of_its_file(path, device):
    assert bytes(Tensor(path).tolist()) == path.read_bytes()
    assert Tensor(path).device == f"DISK:{path}"
    copy = Tensor(path, device, dtypes.int32)
    assert (copy.device, copy.tolist()) == (device, list(range(24)))


KEYS = [np.s_[1], np.s_[1, 1:], np.s_[1, 2, 1:3], np.s_[:, 1], np.s_[..., ::-2], np.s_[0, :0]]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_any_slice_is_read_and_written(path, device, key):
    tensor, expected = grid_in(path), GRID.copy()
    assert tensor[key].tolist() == tensor[key].to(device).tolist() == GRID[key].tolist()
    tensor[key].assign(Tensor(-GRID[key]))
    expected[key] *= -1
    assert ints(path) == expected.ravel().tolist()


def test_every_kind_of_write_reaches_the_file_at_once(path):
    tensor, expected = grid_in(path), GRID.copy()
    for target, make in ((tensor, Tensor), (expected, np.array)):
        target[0, 0] = make([9, 8, 7, 6])
        target[1, [0, 2]] = 5
        target += 100
    assert ints(path) == expected.ravel().tolist()


def test_a_bitcast_of_a_stretch_lies_in_the_file(path):
    contents = Tensor(path)
    assert contents[4:12].bitcast(dtypes.int32).tolist() == [1, 2]
    contents[1:9].bitcast(dtypes.float64).assign([1.5])
    assert np.frombuffer(path.read_bytes()[1:9]).tolist() == [1.5]
    assert contents[1:9].tolist() == list(np.float64(1.5).tobytes())


def test_reading_a_stretch_runs_no_kernel(path, device):
    before = GlobalCounters.kernel_count
    assert Tensor(path)[8:24].bitcast(dtypes.int32).reshape(2, 2)[1].to(device).tolist() == [4, 5]
    assert GlobalCounters.kernel_count == before


def test_a_small_write_does_not_copy_the_file(tmp_path):
    tensor = Tensor.empty(1 << 25, dtype=dtypes.uint8, device=f"disk:{tmp_path / 'large'}")
    tracemalloc.start()
    tensor[5:7].assign([1, 2])
    tensor[7] = 3
    tensor[8:10] += 4
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tensor[4:11].tolist() == [0, 1, 2, 3, 4, 4, 0]
    assert peak < 1 << 24


def test_a_write_changes_nothing_made_before_it(path, device):
    tensor = grid_in(path)
    doubled, copy = tensor * 2, tensor[:, 1].to(device)
    tensor.assign(0)
    assert (doubled.tolist(), copy.tolist()) == ((GRID * 2).tolist(), GRID[:, 1].tolist())
    assert ints(path) == [0] * 24


def test_data_sent_to_a_file_by_name_is_written_over_its_start(path):
    sent = Tensor([7, 8, 9]).to(f"disk:{path}")
    assert ints(path)[:4] == [7, 8, 9, 3]
    Tensor([1, 2], f"disk:{path}")[1] = 5
    assert (sent.tolist(), len(ints(path))) == ([1, 5, 9], 24)


def test_operands_and_copies_leave_the_file_alone(path):
    tensor = grid_in(path)
    row = Tensor([9, 9, 9, 9]).to(tensor.device).realize()
    assert (tensor[[1], 0] + row).tolist() == (GRID[[1], 0] + 9).tolist()
    for copy in (tensor.clone(), tensor.empty_like(), pickle.loads(pickle.dumps(tensor[1]))):
        copy.assign(-1).realize()
    Tensor.rand(4, device=tensor.device).realize()
    assert ints(path) == list(range(24))


def test_replays_write_to_the_file(path):
    step = TinyJit(lambda tensor: tensor.assign(tensor + 1))
    tensor = grid_in(path)
    for count in range(1, 5):
        step(tensor)
        assert ints(path) == list(range(count, count + 24))


def test_a_read_only_file_is_read_and_refuses_writes(path, monkeypatch):
    real_open = os.open

    def open_read_only(name, flags, *rest, **keywords):  # permissions would not stop root
        if name == str(path) and flags & os.O_RDWR:
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(name, flags, *rest, **keywords)

    monkeypatch.setattr(os, "open", open_read_only)
    tensor = grid_in(path)
    for write in (
        lambda: tensor[0].assign(1),
        lambda: tensor.__setitem__([1], 1),
        lambda: tensor.bitcast(dtypes.uint8).assign(1),
        lambda: Tensor([1]).to(f"disk:{path}"),
        lambda: Tensor.empty(25, device=f"disk:{path}"),
    ):
        with pytest.raises(OSError, match="read-only"):
            write()
    assert tensor.clone().realize().assign(1).sum().item() == 24
    assert tensor.tolist() == GRID.tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_shared_memory_is_shared_with_other_processes():
    block = shared_memory.SharedMemory(create=True, size=4)
    try:
        making = f"Tensor.empty(4, dtype='uint8', device='disk:shm:{block.name}')"
        tensor = Tensor.empty(4, dtype="uint8", device=f"disk:shm:{block.name}")
        block.buf[0] = 1
        program = f"from tinycore import Tensor; t = {making}; t[2:] = t[0] + 6"
        subprocess.run([sys.executable, "-c", program], check=True)
        assert tensor.tolist() == list(block.buf) == [1, 0, 7, 7]
    finally:
        block.close()
        block.unlink()


def test_bad_files_are_named(tmp_path, path):
    with pytest.raises(FileNotFoundError, match="absent"):
        Tensor(tmp_path / "absent")
    with pytest.raises(IsADirectoryError):
        Tensor(tmp_path)
    with pytest.raises(ValueError, match="needs a file"):
        Tensor.empty(1, device="disk:")
    with pytest.raises(ValueError, match="cannot name shared memory"):
        Tensor.empty(1, device="disk:shm:a/b")
    path.write_bytes(b"abc")
    with pytest.raises(ValueError, match="3 bytes"):
        Tensor(path, dtype=dtypes.int32)
    assert list(tmp_path.iterdir()) == [path]
