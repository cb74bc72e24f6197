"""Writes a new back end's package from the files in `template/`."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

_TEMPLATE = Path(__file__).with_name("template")


def write_backend(name: str, parent: Path) -> Path:
    """Write the package of the device `name` into a new folder of `parent`, and return that."""
    # The name is also that of a distribution, a module and a class, and goes into DEV.
    if not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name):
        raise ValueError(
            f"{name!r} cannot name a device: start with a letter, and use ASCII letters and digits "
            "with single underscores between them"
        )
    spellings = {
        "MYDEVICE": name.upper(),
        "mydevice": name.lower(),
        "Mydevice": name.title().replace("_", ""),
    }

    def filled(template: str) -> str:
        text = (_TEMPLATE / template).read_text(encoding="utf-8")
        return re.sub("|".join(spellings), lambda match: spellings[match[0]], text)

    package = f"tinycore_{name.lower()}"
    files = {
        "pyproject.toml": filled("pyproject.toml.in"),
        "README.md": filled("README.md.in"),
        f"src/{package}/__init__.py": f'"""The device {name.upper()} for tinycore."""\n',
        f"src/{package}/backend.py": filled("backend.py"),
        f"src/{package}/py.typed": "",
    }
    folder = parent / package
    folder.mkdir()
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
    except OSError:
        shutil.rmtree(folder)
        raise
    return folder
