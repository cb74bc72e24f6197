"""What a device must know of a shader to launch it. It is the first line of the source.

Group 0 has the storage bindings, numbered from 0, and then the loop alarm if there is one. Group 1
has the uniform block: 8 bytes of zeros, and then 8 bytes for each scalar.
"""

from __future__ import annotations

import json
from typing import NamedTuple

UNIFORM_BYTES = 4096
MAX_SCALARS = UNIFORM_BYTES // 8 - 1


class Binding(NamedTuple):
    """Some bytes of one of the kernel's buffers."""

    slot: int
    offset: int
    nbytes: int
    is_written: bool


class Interface(NamedTuple):
    bindings: tuple[Binding, ...]
    has_alarm: bool
    """Whether it sets a word when the driver has cut its loops short."""

    def comment(self) -> str:
        return f"// {json.dumps(self._asdict())}"

    @staticmethod
    def of(source: str) -> Interface:
        fields = json.loads(source.partition("\n")[0].removeprefix("//"))
        return Interface(tuple([Binding(*x) for x in fields["bindings"]]), fields["has_alarm"])
