"""Compiles the claims of `tests/header_claims.py` against sources, into `tests/headers.json`.

usage: python tools/record_headers.py FOLDER

FOLDER has `linux`, `mesa` and `rocr-runtime`: Debian's source packages of those names, unpacked.
With AMD_SOURCES=FOLDER, the tests compile them too, and do not rely on the record.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"
_DEFINITION = r"^(?:struct|enum|union) {0}\w*\s*\{{.*?^\}};|^#define {1}\w+ [^\n]*"


def _include(*paths: Path) -> str:
    return "".join(f'#include "{path.absolute()}"\n' for path in paths)


def _tables(mesa: Path, generation: str) -> str:
    """Macros from Mesa's header of AMD's tables, which has each field's word only in comments."""
    folder = mesa / "src/amd/packets"
    inputs = [
        folder / name
        for x in ("gfx11", "gfx12")
        for name in (f"cp_pm4_table_data_{x}.json", f"pm4_it_opcodes_{x}.h")
    ]
    script = folder / "parse_cp_pm4_table_data_json.py"
    header = subprocess.check_output([sys.executable, script, *inputs, generation, "packets_h"])
    macros: dict[str, int | str] = {}
    packet, word = "", 0
    for line in header.decode().splitlines():
        field = None
        if found := re.match(r"/\* (\w+) PKT3_(\w+) word (\d+)(?:.* is: (\w+))?", line):
            packet, word = found[2] * (found[1] == "MEC"), int(found[3])  # the compute engine's
            macros[f"WORDS_{packet}"] = word + 1
            field = found[4] and (found[4], 0, 32)
        elif found := re.match(r"#define +S_\w+?_(\w+)\(x\).*& (\w+)\) << (\d+)", line):
            field = found[1].removesuffix("_MEC"), int(found[3]), int(found[2], 16).bit_length()
        elif packet and (found := re.match(r"#define +V_\w+?_(\w+) +(\d+)", line)):
            if packet in ("COPY_DATA", "EVENT_WRITE", "RELEASE_MEM", "WAIT_REG_MEM", "WRITE_DATA"):
                macros[f"VALUE_{found[1]}"] = found[2]
        if packet and field:
            name = field[0].replace("SRC_REG_OFFSET_LO", "SRC_REG_OFFSET")
            macros[f"PLACE_{packet}_{name}"] = 32 * word + field[1]
            macros[f"END_{packet}_{name}"] = 32 * word + field[1] + field[2]
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def preamble(sources: Path, group: str) -> str:
    """The C that declares what a group of claims is about."""
    amd = sources / "linux/drivers/gpu/drm/amd"
    if group == "kfd_ioctl.h":
        return _include(sources / "linux/include/uapi/linux" / group)
    if group.startswith("gc_"):
        bases = "aldebaran" if group.startswith("gc_9") else "sienna_cichlid"
        paths = [amd / f"include/asic_reg/gc/{group}_{x}.h" for x in ("offset", "sh_mask")]
        return (
            "#define __maybe_unused\n"
            + _include(*paths, amd / f"include/{bases}_ip_offset.h")
            + "#define ADDRESS(x) (reg##x + "
            + "(reg##x##_BASE_IDX ? GC_BASE__INST0_SEG1 : GC_BASE__INST0_SEG0))"
        )
    if group.startswith("pm4_"):
        return _tables(sources / "mesa", group.removeprefix("pm4_"))
    if group == "rocr":
        names = "sdma_registers.h", "registers.h"
        paths = [next((sources / "rocr-runtime").rglob(name)) for name in names]
        return f"#define LITTLEENDIAN_CPU\n{_include(*paths)}using namespace rocr::AMD;"
    if group == "rgp":  # the structs are private to a file that needs all of Mesa to compile
        common = sources / "mesa/src/amd/common"
        text = (common / "ac_sqtt.h").read_text() + (common / "ac_rgp.c").read_text()
        found = re.findall(_DEFINITION.format("(?:rgp_)?sqtt_", "SQTT_"), text, re.M | re.S)
        return "\n".join(x for x in found if not re.search("queue_(info|event)|_spm_", x))
    return _include(amd / ("include" if "enum" in group else "amdgpu") / group)


def compiled(sources: Path, group: str) -> dict[str, int]:
    from header_claims import FROM_SOURCES, evaluate

    compiler = "g++" if group == "rocr" else "gcc"
    return evaluate(preamble(sources, group), sorted(FROM_SOURCES[group]), compiler)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.path.insert(0, str(TESTS))
    from header_claims import FROM_SOURCES

    groups = {group: compiled(Path(sys.argv[1]), group) for group in FROM_SOURCES}
    record = {"version": 1, "groups": groups}
    (TESTS / "headers.json").write_text(json.dumps(record, indent=0) + "\n")
