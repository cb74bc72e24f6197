"""Lines of a benchmark that sets one figure beside a peer's."""

from __future__ import annotations

import importlib.util
import sys


def report(work: str, ours: float, peer: str, theirs: float, unit: str, note: str = "") -> None:
    print(
        f"{work:<34} tinycore {ours:8.2f}  {peer:>14} {theirs:8.2f} {unit:<8} "
        f"ratio {ours / theirs:5.2f}  {note}".rstrip(),
        flush=True,
    )


def check(what: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        sys.exit(f"wrong {what}: {ours!r}, where the peer has {theirs!r}")


def is_installed(peer: str) -> bool:
    if importlib.util.find_spec(peer) is None:
        print(f"skipped the comparisons that need {peer}: it is not installed")
        return False
    return True
