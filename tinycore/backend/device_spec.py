"""The name of a device: `[IFACE+]DEVICE[:INDEX][:RENDERER[:ARCH]]`, or `DISK:PATH`."""

from __future__ import annotations

import re
from dataclasses import dataclass

_FORM = re.compile(
    r"(?:(\w+)\+)?(\w+)(?::(\d+))?(?::((?:[a-z_]\w*)?)(?::([\w.+-]*))?)?", re.I | re.A
)


@dataclass(frozen=True)
class DeviceSpec:
    """Names are upper case and the architecture is lower case. What was left out is empty."""

    name: str
    index: int = 0
    interface: str = ""
    renderer: str = ""
    arch: str = ""
    path: str = ""

    @staticmethod
    def parse(text: str) -> DeviceSpec:
        if text[:5].upper() == "DISK:":
            return DeviceSpec("DISK", path=text[5:])
        match = _FORM.fullmatch(text.strip())
        if match is None:
            raise ValueError(
                f"{text!r} is not a device; the form is [IFACE+]DEVICE[:INDEX][:RENDERER[:ARCH]], "
                "as in CPU or CPU:1"
            )
        interface, name, index, renderer, arch = (part or "" for part in match.groups())
        return DeviceSpec(
            name.upper(), int(index or 0), interface.upper(), renderer.upper(), arch.lower()
        )

    def __str__(self) -> str:
        if self.path:
            return f"{self.name}:{self.path}"
        head = (
            f"{self.interface}+" * bool(self.interface)
            + self.name
            + f":{self.index}" * bool(self.index)
        )
        return f"{head}:{self.renderer}:{self.arch}".rstrip(":")
