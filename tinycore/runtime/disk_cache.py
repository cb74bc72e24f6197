"""A bounded cache of bytes on disk, shared by processes with no lock. A fault in it is a miss.

An entry is one file: `_MAGIC`, a SHA-256 of its name and payload, then the payload. It was last
used at its modification time. The folder's size is kept in a ledger, a file that grows by one byte
for each block written: appends from many processes add up, so only a full cache is scanned.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import time
from pathlib import Path

from tinycore.options import options

_MAGIC = b"tinycore-cache 1\n"
_LEDGER = "tinycore-ledger-1"
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.tinycore(?P<temporary>\.[0-9a-f]{16}\.tmp)?")
_BLOCK_BYTES = 4096
_KEPT_BY_A_SWEEP = 0.8  # of the limit, so that the next sweep is many writes away
_ABANDONED_SECONDS = 3600
# RuntimeError: the user has no home folder. ValueError: the path has a NUL.
_FAULTS = (OSError, RuntimeError, ValueError)


def folder() -> Path:
    """Where the entries are kept."""
    if chosen := options().TINYCORE_CACHE:
        return Path(chosen).expanduser()
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local") / "tinycore"
    if sys.platform == "darwin":
        return Path.home() / "Library/Caches/tinycore"
    # The XDG Base Directory Specification says to ignore a relative path.
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "tinycore"


def _path(key: str) -> Path:
    digest = hashlib.sha256(_MAGIC + key.encode(errors="surrogatepass")).hexdigest()
    return folder() / f"{digest}.tinycore"


def _header(path: Path, payload: bytes) -> bytes:
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(payload)
    return _MAGIC + checksum.digest()


def _blocks(nbytes: int) -> int:
    return max(-(-nbytes // _BLOCK_BYTES), 1)


def read(key: str) -> bytes | None:
    """What was last written under `key`, if it is still there and intact."""
    if not options().TINYCORE_CACHE_MB:
        return None
    try:
        path = _path(key)
        with path.open("rb") as file:
            header, payload = file.read(len(_MAGIC) + hashlib.sha256().digest_size), file.read()
    except _FAULTS:
        return None
    if header != _header(path, payload):
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return payload


def write(key: str, payload: bytes) -> None:
    """Keep `payload` under `key`, if the folder and the limit allow."""
    limit = (options().TINYCORE_CACHE_MB << 20) // _BLOCK_BYTES
    with contextlib.suppress(*_FAULTS):
        path = _path(key)
        entry = _header(path, payload) + payload
        if _blocks(len(entry)) > limit * _KEPT_BY_A_SWEEP:
            return
        # Entries are machine code, so other users must not be able to change them.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _replace(path, entry)
        _account(path.parent, _blocks(len(entry)), limit)


def _replace(path: Path, entry: bytes) -> None:
    temporary = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
    try:
        temporary.write_bytes(entry)
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def _account(home: Path, blocks: int, limit: int) -> None:
    try:
        ledger = open(home / _LEDGER, "ab", buffering=0, opener=_open_unless_link)  # noqa: SIM115
    except OSError:
        _sweep(home, limit)
        return
    with ledger:
        ledger.write(bytes(blocks))
        total = os.fstat(ledger.fileno()).st_size
        # A new ledger knows nothing of the entries that are there already.
        if total > limit or total == blocks:
            # Emptied first, so an entry written during the sweep counts twice and never not at all.
            ledger.truncate(0)
            ledger.write(bytes(_sweep(home, limit)))


def _open_unless_link(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)


def _sweep(home: Path, limit: int) -> int:
    """Delete abandoned writes and the entries used longest ago. Returns the blocks left."""
    entries = []
    for file in list(os.scandir(home)):
        name = _OUR_FILES.fullmatch(file.name)
        with contextlib.suppress(OSError):  # another process may be sweeping too
            if name is None or not file.is_file(follow_symlinks=False):
                continue
            status = file.stat()
            if not name["temporary"]:
                entries.append((status.st_mtime_ns, _blocks(status.st_size), file.path))
            elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                os.unlink(file.path)
    total = sum(blocks for _, blocks, _ in entries)
    for _, blocks, path in sorted(entries):
        if total <= limit * _KEPT_BY_A_SWEEP:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
        total -= blocks
    return total
