import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tinycore
from tinycore import Tensor, dtypes, nn

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.M | re.S)


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "tools" / "write_api_reference.py"))["page"]


def program(text):
    """A page's Python blocks, each on the lines that it has in the page."""
    lines = []
    for block in FENCED.finditer(text):
        indent, language, code = block.groups()
        if language.startswith("python") and 'title="fragment"' not in language:
            lines += [""] * (text.count("\n", 0, block.start(3)) - len(lines))
            lines += [line.removeprefix(indent) for line in code.splitlines()]
    return "\n".join(lines)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text("utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_current(reference):
    written = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert written == reference(), "run python tools/write_api_reference.py"


def test_the_reference_has_every_public_name(reference):
    first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", reference(), re.M))
    listed = set(re.findall(r"[`.](\w+)(?=[`(.])", first_cells)) | {
        "Tensor",
        "nn",
        "optim",
        "state",
    }
    for module in (tinycore, nn, nn.optim, nn.state):
        assert set(module.__all__) <= listed
    assert {name for name in dir(Tensor) if name[0] != "_"} <= listed
    assert {name for name in dir(dtypes) if name[0] != "_"} <= set(re.findall(r"\w+", reference()))


@pytest.mark.parametrize("thing", [Tensor.relu, nn.Linear, nn.state.safe_load])
def test_a_public_name_needs_a_docstring(reference, monkeypatch, thing):
    monkeypatch.setattr(thing, "__doc__", None)
    with pytest.raises(ValueError, match=f"no docstring: {thing.__name__}"):
        reference()


def test_blocks_keep_their_lines_and_fragments_are_left_out():
    text = '```python\na\n```\n```python title="fragment"\nb\n```\n  ```python\n  c\n  ```\n'
    assert program(text).split("\n") == ["", "a", "", "", "", "", "", "c"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if program(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page, tmp_path):
    # A process of its own, since an example may register a device or change a setting for good.
    script = tmp_path / "page.py"
    script.write_text(program(page.read_text("utf-8")), "utf-8")
    done = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env={**os.environ, "DEV": "CPU"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, f"the line numbers are those of {page.name}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", page.read_text("utf-8")))
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
