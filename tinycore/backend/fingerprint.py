"""A fingerprint of source code, so that a change to a compiler retires what it compiled."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_fingerprint(*folders: Path) -> str:
    """A hash of the names and contents of the Python files under `folders`, wherever those are."""
    digest = hashlib.sha256()
    for number, root in enumerate(folders):
        files = {path.relative_to(root).as_posix(): path for path in root.rglob("*.py")}
        for name in sorted(files):
            if files[name].is_file():  # an editor's lock file is a link to nothing
                source = files[name].read_bytes()
                digest.update(f"{number} {name!a} {len(source)}\n".encode() + source)
    return digest.hexdigest()
