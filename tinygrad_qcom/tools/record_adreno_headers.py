"""Records what KGSL's header and Mesa's XML say of each name that the driver declares.

    python tools/record_adreno_headers.py KGSL_CHECKOUT MESA_SOURCE > tests/adreno_headers.json

The first is github.com/qualcomm-linux/kgsl. The second is Mesa 25.2, whose names are the ones used.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tinygrad_qcom.driver.abi import kgsl, pm4, registers

FILES = ("a6xx", "a6xx_descriptors", "a6xx_enums", "adreno_pm4", "adreno_common")
PACKETS = [
    "EVENT_WRITE",
    "EXEC_CS",
    "INDIRECT_BUFFER",
    "LOAD_STATE6",
    "MEM_WRITE",
    "REG_TO_MEM",
    "WAIT_MEM_GTE",
]


def evaluate(prelude: str, expressions: Sequence[str]) -> dict[str, int]:
    lines = "".join(f'printf("%llu\\n", (unsigned long long)({x}));\n' for x in expressions)
    includes = "".join(f"#include <{x}.h>\n" for x in ["assert", "stddef", "stdio", "stdbool"])
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "facts"), f"{includes}{prelude}\nint main() {{{lines}}}"
        command = ["gcc", "-w", "-xc", "-", "-o", str(program)]
        subprocess.run(command, input=source.encode(), check=True)
        return dict(zip(expressions, map(int, subprocess.check_output([program]).split())))


def kernel_facts(checkout: Path) -> dict[str, int]:
    expressions = [name for name in vars(kgsl) if name.startswith("KGSL_")]
    expressions += [f"IOCTL_KGSL_{request.name}" for request in kgsl.Ioctl]
    for name, struct in kgsl.STRUCTS.items():
        expressions.append(f"sizeof(struct {name})")
        for field, _ in struct._fields_:
            expressions += [f"offsetof(struct {name}, {field})"]
            expressions += [f"sizeof(((struct {name} *)0)->{field})"]
    header = checkout.resolve() / "include/uapi/linux/msm_kgsl.h"
    facts = evaluate(f'#define __user\n#include "{header}"', expressions)
    return {name: value % (1 << 32) for name, value in facts.items()}  # to C, 1 << 31 is negative


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _applies(element: Element) -> bool:
    """Whether its `variants`, such as `A2XX-A4XX` or `A6XX-`, include the sixth generation."""
    spans = [re.findall(r"\d|-$", x) for x in element.get("variants", "A1XX-").split(",")]
    return any(not x or int(x[0]) <= 6 <= int(x[-1].replace("-", "9")) for x in spans)


def _walk(element: Element) -> Iterator[Element]:
    for child in filter(_applies, element):
        yield child
        yield from _walk(child)


class Database:
    def __init__(self, mesa: Path) -> None:
        folder = mesa / "src/freedreno/registers/adreno"
        roots = [ElementTree.parse(folder / f"{name}.xml").getroot() for name in FILES]
        self._elements = [x for root in roots for x in _walk(root)]

    def named(self, name: str, *tags: str) -> Element:
        (found,) = [x for x in self._elements if x.get("name") == name and _tag(x) in tags]
        return found

    def value(self, name: str) -> int:
        return int(self.named(name, "value").attrib["value"], 0)

    def fields(self, word: Element) -> dict[str, list[int]]:
        sets = [
            x for x in self._elements if _tag(x) == "bitset" and x.get("name") == word.get("type")
        ]
        return {
            x.attrib["name"]: [int(x.get(end) or x.attrib["pos"]) for end in ("low", "high")]
            + [int(x.get("shr", 0))]
            for holder in (*sets, word)
            for x in _walk(holder)
            if _tag(x) == "bitfield"
        }

    def register(self, name: str) -> dict[str, Any]:
        found = self.named(name, "reg32", "reg64")
        offset, words = int(found.attrib["offset"], 0), int(_tag(found)[3:]) // 32
        return {"offset": offset, "words": words, "fields": self.fields(found)}

    def words(self, domain: str) -> dict[str, Element]:
        members = _walk(self.named(domain, "domain"))
        return {x.attrib["name"]: x for x in members if _tag(x) in ("reg32", "reg64")}

    def positions(self, domain: str) -> dict[str, int]:
        """The word of a packet or descriptor in which each field lies."""
        return {
            field: int(word.attrib["offset"], 0)
            for name, word in self.words(domain).items()
            for field in self.fields(word) or [name]
        }


def hardware_facts(mesa: Path) -> dict[str, Any]:
    database = Database(mesa)
    opcodes = {f"CP_{x.name}": database.value(f"CP_{x.name}") for x in pm4.Opcode}
    offsets = [database.register(name)["offset"] for name in registers.REGISTERS]
    calls = [f"pm4_pkt4_hdr({x}, {1 + i % 3})" for i, x in enumerate(offsets[::4])]
    calls += [f"pm4_pkt7_hdr({x}, {i})" for i, x in enumerate(opcodes.values())]
    header = mesa.resolve() / "src/freedreno/common/freedreno_pm4.h"
    return {
        "registers": {name: database.register(name) for name in registers.REGISTERS},
        "words": {
            name: database.fields(database.words(name[:-2])[name[-1]]) for name in registers.WORDS
        },
        "enums": {name: database.value(name) for name in registers.ENUMS} | opcodes,
        "positions": {
            name: database.positions(name)
            for name in ("A6XX_TEX_CONST", *(f"CP_{x}" for x in PACKETS))
        },
        "headers": evaluate(f'#include "{header}"', calls),
    }


if __name__ == "__main__":
    checkout, mesa = map(Path, sys.argv[1:])
    commit = subprocess.run(["git", "-C", checkout, "rev-parse", "HEAD"], capture_output=True)
    sources = {
        "kgsl": commit.stdout.decode().strip(),
        "mesa": (mesa / "VERSION").read_text().strip(),
    }
    facts = {"sources": sources, "kgsl": kernel_facts(checkout), **hardware_facts(mesa)}
    parts = [
        f"{json.dumps(section)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items())
        + "\n}"
        for section, rows in facts.items()
    ]
    print("{\n" + ",\n".join(parts) + "\n}")
