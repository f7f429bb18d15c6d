"""Noticing that a script which was started with `!` ran out of GPU memory."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from ...core import patches
from ...frameworks import libraries

_TAIL = 16_000  # characters


class _Tail:
    """A stream that passes everything on, and remembers the end of it."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.text = stream, ""

    def write(self, text: str) -> Any:
        self.text = (self.text + text)[-_TAIL:]
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Scripts:
    def __init__(self) -> None:
        self.failure = ""  # the error's line, if a script of the running cell has failed so

    def follow(self) -> None:
        if hasattr(module := sys.modules.get("ipykernel.zmqshell"), "system"):
            patches.wrap(module, "system", self._run)

    def _run(self, system: Any, *arguments: Any, **keywords: Any) -> Any:
        with contextlib.redirect_stdout(_Tail(sys.stdout)) as tail:
            status = system(*arguments, **keywords)
        lines = tail.text.splitlines() if status else []
        found = [line for line in lines if libraries.says_gpu_is_full(line, script=True)]
        self.failure = found[-1] if found else self.failure
        return status
