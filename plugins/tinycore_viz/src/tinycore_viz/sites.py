"""Finds the lines of the user's code that are running, and gives each such stack a number."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import pluggy

import tinycore

_DEPTH = 4
_LIBRARIES = (
    *(os.path.dirname(x) + os.sep for x in (tinycore.__file__, pluggy.__file__, __file__)),
    contextlib.__file__,
    "<frozen ",
)


class Sites:
    def __init__(self, write: Callable[[Any], None]) -> None:
        self._write = write
        self._is_users: dict[str, bool] = {}
        self._known: dict[tuple[int, ...], int] = {}
        self._numbers = itertools.count()
        self._codes: list[CodeType] = []  # keeps their ids from being used again

    def here(self) -> int:
        """This runs for every tensor. Hashing code or asking for a line's number would be slow."""
        frame: FrameType | None = sys._getframe(2)
        frames: list[FrameType] = []
        key: tuple[int, ...] = ()
        while frame is not None:
            code = frame.f_code
            if (is_users := self._is_users.get(file := code.co_filename)) is None:
                is_users = self._is_users[file] = not file.startswith(_LIBRARIES)
            if is_users:
                frames.append(frame)
                key += id(code), frame.f_lasti
                if len(frames) == _DEPTH:
                    break
            frame = frame.f_back
        if (number := self._known.get(key)) is None:
            number = next(self._numbers)
            self._codes += [frame.f_code for frame in frames]
            self._write(("site", number, list(map(_describe, frames))))
            self._known[key] = number
        return number


def _describe(frame: FrameType) -> tuple[str, int, str, str]:
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    return file, line, frame.f_code.co_qualname, linecache.getline(file, line).strip()
