import os
import subprocess
import sys
from pathlib import Path

import pytest

from tinycore.backend.fingerprint import source_fingerprint
from tinycore.options import Context
from tinycore.runtime import disk_cache
from tinycore.runtime.disk_cache import read, write

MEGABYTE = 1 << 20


@pytest.fixture(autouse=True)
def home(tmp_path):
    with Context(TINYCORE_CACHE=tmp_path / "a cache", TINYCORE_CACHE_MB=1):
        yield tmp_path / "a cache"


def entries(home):
    return list(home.glob("*.tinycore"))


def fill(count, nbytes=100_000):
    for number in range(count):
        write(f"filler {number}", bytes(nbytes))


@pytest.mark.parametrize("key", ["", "../a/b", "é\0\ud800", pytest.param("k" * 9999, id="long")])
def test_any_text_is_a_key(key):
    assert read(key) is None
    for payload in (b"first", b""):
        write(key, payload)
        assert read(key) == payload
    assert read(key + " ") is None


def test_a_damaged_entry_is_a_miss_until_it_is_written_again(home):
    write("key", b"payload")
    (path,) = entries(home)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert read("key") is None
    write("key", b"payload")
    assert read("key") == b"payload"


def test_an_entry_under_another_name_is_a_miss(home):
    write("a", b"1")
    write("b", b"2")
    os.replace(*entries(home))
    assert read("a") is read("b") is None


def test_a_folder_that_cannot_be_made_only_costs_time(home):
    home.write_text("a file")
    write("key", b"payload")
    assert read("key") is None
    assert home.read_text() == "a file"


def test_a_failed_write_keeps_the_old_entry_and_leaves_nothing(home, monkeypatch):
    def disk_full(path, data):
        path.touch()
        raise OSError("no space left")

    write("key", b"old")
    before = set(home.iterdir())
    monkeypatch.setattr(Path, "write_bytes", disk_full)
    write("key", b"new")
    assert read("key") == b"old"
    assert set(home.iterdir()) == before


def test_a_limit_of_zero_turns_the_cache_off(home):
    write("old", b"1")
    with Context(TINYCORE_CACHE_MB=0):
        write("new", b"2")
        assert read("old") is None
    assert len(entries(home)) == 1


def test_the_entries_used_longest_ago_go_first(home):
    for age, key in enumerate(["unused", "used"], 1):
        before = set(entries(home))
        write(key, bytes(100_000))
        os.utime((set(entries(home)) - before).pop(), (1000 - age, 1000 - age))
    fill(5)
    for path in entries(home):
        if path.stat().st_mtime > 1000:
            os.utime(path, (2000, 2000))
    assert read("used") is not None
    for key in "wxyz":
        write(key, bytes(100_000))
    assert read("unused") is None
    assert read("used") is not None and read("z") is not None


def test_the_folder_stays_within_its_limit_and_is_seldom_scanned(home, monkeypatch):
    scans, scan = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scan(path))
    for number in range(600):
        write(str(number), bytes(4000))
        if number % 20 == 0:
            assert sum(os.path.getsize(home / name) for name in os.listdir(home)) <= MEGABYTE
    assert 1 < len(scans) < 15


def test_a_payload_beyond_the_limit_evicts_nothing():
    write("small", b"1")
    write("large", bytes(2 * MEGABYTE))
    assert (read("small"), read("large")) == (b"1", None)


def test_the_limit_holds_after_the_ledger_is_lost(home):
    for _ in range(3):
        for number in range(7):
            write(f"{len(entries(home))} {number}", bytes(100_000))
        next(home.glob("*ledger*")).unlink()
    assert sum(path.stat().st_size for path in entries(home)) <= MEGABYTE


def test_only_our_own_abandoned_files_are_deleted(home):
    home.mkdir()
    abandoned, in_progress = (home / f"{'a' * 64}.tinycore.{digit * 16}.tmp" for digit in "01")
    foreign = [home / name for name in ("notes.txt", "x.tinycore", "x.tmp", "a" * 64)]
    for path in (abandoned, *foreign):
        path.write_bytes(bytes(MEGABYTE))
        os.utime(path, (0, 0))
    in_progress.touch()
    fill(25)
    assert not abandoned.exists()
    assert all(path.exists() for path in (in_progress, *foreign))


def test_processes_share_a_full_cache_and_never_see_half_an_entry(home):
    program = """if True:
        import random
        from tinycore.runtime.disk_cache import read, write
        hits = 0
        for _ in range(400):
            a, b = random.randrange(60), random.randrange(60)
            write(str(a), bytes([a]) * 30_000)
            assert (found := read(str(b))) in (None, bytes([b]) * 30_000)
            hits += found is not None
        assert hits
    """
    environment = os.environ | {"TINYCORE_CACHE": str(home), "TINYCORE_CACHE_MB": "1"}
    workers = [subprocess.Popen([sys.executable, "-c", program], env=environment) for _ in range(3)]
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert sum(path.stat().st_size for path in home.iterdir()) <= MEGABYTE


@pytest.mark.parametrize(
    ("system", "variables", "expected"),
    [
        ("linux", {"XDG_CACHE_HOME": "{}/xdg"}, "xdg/tinycore"),
        ("linux", {"XDG_CACHE_HOME": "relative"}, ".cache/tinycore"),
        ("darwin", {}, "Library/Caches/tinycore"),
        ("win32", {"LOCALAPPDATA": "{}/local"}, "local/tinycore"),
    ],
)
def test_the_default_folder_follows_the_system(system, variables, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setattr(sys, "platform", system)
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(tmp_path))
    with Context(TINYCORE_CACHE=""):
        assert disk_cache.folder() == tmp_path / expected


def test_a_fingerprint_follows_python_files_and_not_their_place(tmp_path):
    def fingerprint(place, files):
        for name, text in files.items():
            (tmp_path / place / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / place / name).write_text(text)
        return source_fingerprint(tmp_path / place)

    first = fingerprint("first", {"sub/a.py": "1"})
    assert fingerprint("moved", {"sub/a.py": "1", "notes.txt": ""}) == first
    assert fingerprint("edited", {"sub/a.py": "2"}) != first
    assert fingerprint("renamed", {"sub/b.py": "1"}) != first
