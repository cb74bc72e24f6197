"""Compiles NVIDIA's headers, and records what they say of each name that the driver uses.

    python tools/record_headers.py OPEN_GPU_KERNEL_MODULES OPEN_GPU_DOC

The arguments are git clones of those two repositories of github.com/NVIDIA. The first gives every
tagged release of the supported branches. Only the second has the QMDs and all classes' methods.
No value is taken from our code, only names. The result is tests/headers.json.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tinygrad_nv.driver.kernel import methods, numbers, qmd
from tinygrad_nv.driver.kernel.bits import Bits
from tinygrad_nv.driver.kernel.generations import GENERATIONS
from tinygrad_nv.driver.kernel.structs import BRANCHES, Structs

SDK = "src/common/sdk/nvidia/inc"
FOLDERS = [SDK, "src/nvidia/arch/nvalloc/unix/include", "kernel-open/nvidia-uvm"]
FOLDERS += ["kernel-open/common/inc"]
HEADERS = """nvtypes nvmisc nvos nverror nvstatus nv-ioctl nv_escape nv-unix-nvos-params-wrappers
    uvm_linux_ioctl alloc/alloc_channel ctrl/ctrl0000/ctrl0000gpu ctrl/ctrl0080/ctrl0080gpu
    ctrl/ctrl2080/ctrl2080gpu ctrl/ctrl2080/ctrl2080gr ctrl/ctrla06c ctrl/ctrlc36f"""
CLASSES = "0000 003e 0040 0080 2080 9067 90f1 a06c c361"
QMD_CLASSES = {(2, 2): "c3", (3, 0): "c6 c7 c9", (4, 0): "cb", (5, 0): "cd ce"}
OLDER_NAMES = {
    "GRID_": "CTA_RASTER_",
    "QMD_MINOR_VERSION": "QMD_VERSION",
    "REGISTER_COUNT": "REGISTER_COUNT_V",
}


def git(repository: str, *arguments: str) -> bytes:
    return subprocess.check_output(["git", "-C", repository, *arguments])


def evaluate(
    repository: str, commit: str, folders: list[str], headers: Iterable[str], lines: list[str]
) -> dict[str, Any]:
    """Runs `lines`, each of which prints a name and its numbers."""
    with tempfile.TemporaryDirectory() as work:
        archive = git(repository, "archive", f"{commit}^{{tree}}", *(f"{x}/*.h" for x in folders))
        subprocess.run(["tar", "x", "-C", work], input=archive, check=True)
        source = ["#include <stdio.h>", "#include <stddef.h>", "#define MW(x) x"]
        source += ["#define BIT(x) (1u << (x))", *(f"#include <{x}.h>" for x in headers)]
        source += ["int main(void) {", *lines, "}"]
        # The class headers of open-gpu-doc include this one, which that repository lacks.
        Path(work, "nvtypes.h").write_text("typedef unsigned NvU32, NvV32;")
        Path(work, "main.c").write_text("\n".join(source))
        includes = [f"-I{folder}" for folder in folders]
        subprocess.run(["cc", "-w", "-DNV_LINUX", *includes, "-I.", "main.c"], cwd=work, check=True)
        rows = map(str.split, subprocess.check_output([f"{work}/a.out"], text=True).splitlines())
        return {name: int(x[0]) if len(x) == 1 else list(map(int, x)) for name, *x in rows}


def show(name: str, *expressions: str) -> str:
    values = "".join(f", (long long)({expression})" for expression in expressions)
    return f'printf("{name}{" %lld" * len(expressions)}\\n"{values});'


def show_constant(name: str, is_field: bool) -> str:
    # A field is defined as `high:low`, which completes a conditional expression.
    return show(name, f"1 ? {name}", f"0 ? {name}") if is_field else show(name, name)


def if_defined(name: str, line: str) -> str:
    return f"#ifdef {name}\n{line}\n#endif"


def constants(namespace: object) -> dict[str, bool]:
    """The names of the numbers in a module or class, and whether each is a field."""
    found = {k: v for k, v in vars(namespace).items() if isinstance(v, int | Bits) and k[0] != "_"}
    return {name: isinstance(value, Bits) for name, value in found.items()}


def release_facts(repository: str, tag: str) -> dict[str, Any]:
    lines = [show_constant(name, is_field) for name, is_field in constants(numbers).items()]
    for struct in vars(Structs(int(tag[:3]))).values():
        name = struct.__name__
        lines.append(show(name, f"sizeof({name})"))
        for member in (member for member, _ in struct._fields_ if member[0] != "_"):
            size = f"sizeof((({name} *)0)->{member})"
            lines.append(show(f"{name}.{member}", f"offsetof({name}, {member})", size))
    used = sorted({f"{number:x}" for row in GENERATIONS.values() for number in row[:4]})
    headers = HEADERS.split() + [f"class/cl{number}" for number in CLASSES.split() + used]
    return evaluate(repository, tag, FOLDERS, headers, lines)


def chip_classes(repository: str, tag: str) -> dict[str, list[str]]:
    """Which of the classes that we name each chip has."""
    table = git(repository, "show", f"{tag}:src/nvidia/generated/g_gpu_class_list.c").decode()
    found = {}
    for chip in GENERATIONS:
        lists = re.findall(rf"ClassDescriptorList_{chip}\(.*?\n}}", table, re.S)
        found[chip] = sorted(set(re.findall(r"\w+", " ".join(lists))) & set(constants(numbers)))
    return found


def method_facts(repository: str) -> dict[str, Any]:
    """Of each class that has a header. A class lacks the names that its header does not define."""
    folders = ["classes/host", "classes/compute", "classes/dma-copy"]
    present = git(repository, "ls-tree", "-r", "--name-only", "HEAD", *folders).decode()
    engines = {"channel": methods.Host, "compute": methods.Compute, "copy": methods.CopyEngine}
    headers, lines = [], []
    for kind, engine in engines.items():
        for number in sorted({getattr(row, kind) for row in GENERATIONS.values()}):
            if f"/cl{number:x}.h" in present:
                headers.append(f"cl{number:x}")
                for name, is_field in constants(engine).items():
                    full = f"NV{number:X}_{name}"
                    lines.append(if_defined(full, show_constant(full, is_field)))
    for (major, minor), classes in QMD_CLASSES.items():
        for number in classes.split():
            headers.append(f"cl{number}c0qmd")
            text = git(repository, "show", f"HEAD:classes/compute/cl{number}c0qmd.h").decode()
            prefix = f"NV{number.upper()}C0_QMDV{major:02}_{minor:02}_"
            for name in qmd.LAYOUTS[major, minor]:
                for new, old in OLDER_NAMES.items():
                    name = name.replace(new, old) if major < 4 else name
                pattern = rf"define ({prefix}{name}(?:_LOWER|_UPPER)?(?:_SHIFTED\d)?)(\(i\))? "
                for full, indexed in re.findall(pattern, text):
                    for use in (f"{full}(0)", f"{full}(1)") if indexed else (full,):
                        lines.append(show_constant(use, True))
            for name in constants(qmd):
                lines.append(if_defined(prefix + name, show_constant(prefix + name, False)))
    return evaluate(repository, "HEAD", folders, headers, lines)


def newer_channel_facts(repository: str, tag: str) -> dict[str, Any]:
    """open-gpu-doc stops at Ampere's channel. The driver has abridged headers of the later ones."""
    classes = sorted({x.channel for x in GENERATIONS.values() if x.qmd_version >= (4, 0)})
    lines = [
        if_defined(f"NV{number:X}_{name}", show_constant(f"NV{number:X}_{name}", is_field))
        for number in classes
        for name, is_field in constants(methods.Host).items()
    ]
    headers = ["nvtypes", *(f"class/cl{number:x}" for number in classes)]
    return evaluate(repository, tag, [SDK], headers, lines)


def main(modules: str, documents: str) -> None:
    tags = [tag for tag in git(modules, "tag").decode().split() if int(tag[:3]) in BRANCHES]
    tags.sort(key=lambda tag: [int(part) for part in tag.split(".")])
    releases: list[dict[str, Any]] = []
    before: dict[str, Any] = {}
    for tag in tags:
        facts = release_facts(modules, tag)
        if facts != before:
            changes = {x: facts.get(x) for x in before | facts if facts.get(x) != before.get(x)}
            releases.append({"tags": [], "changes": changes})
        releases[-1]["tags"].append(tag)
        before = facts
    record = {
        "version": 1,
        "releases": releases,
        "chips": chip_classes(modules, tags[-1]),
        "open-gpu-doc": git(documents, "rev-parse", "HEAD").decode().strip(),
        "methods": method_facts(documents) | newer_channel_facts(modules, tags[-1]),
    }
    text = re.sub(r"\[[^][{}]*\]", lambda x: " ".join(x[0].split()), json.dumps(record, indent=1))
    Path(__file__).parent.parent.joinpath("tests/headers.json").write_text(text + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
