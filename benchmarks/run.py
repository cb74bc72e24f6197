"""Runs benchmarks, each in a process of its own. One whose peer is missing is skipped by name.

usage: python benchmarks/run.py [SCRIPT ...]   (all of them by default)
"""

import re
import subprocess
import sys
from pathlib import Path


def run(script: Path) -> bool:
    """Returns whether all went well."""
    print(f"== {script.name}", flush=True)
    finished = subprocess.run([sys.executable, script], stderr=subprocess.PIPE, text=True)
    missing = re.search(r"^ModuleNotFoundError: No module named '(\w+)'$", finished.stderr, re.M)
    if finished.returncode and missing and not missing[1].startswith(("tinycore", "tinygrad_")):
        print(f"skipped: it needs {missing[1]}, which is not installed", flush=True)
        return True
    sys.stderr.write(finished.stderr)
    return not finished.returncode


if __name__ == "__main__":
    others = (path for path in Path(__file__).parent.glob("*.py") if path.name != "run.py")
    every = sorted(path for path in others if "__main__" in path.read_text("utf-8"))
    sys.exit(not all([run(path) for path in list(map(Path, sys.argv[1:])) or every]))  # noqa: C419
