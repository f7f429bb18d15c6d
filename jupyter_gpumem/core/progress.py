"""One line that says how far a long copy has come, in the cell and on the kernel's row."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator

_QUIET_SECONDS, _EVERY_SECONDS = 1.0, 0.25


class Progress:
    def __init__(self) -> None:
        self.text: str | None = None
        self._due, self._prints = math.inf, False

    @contextlib.contextmanager
    def shown(self, *, in_cell: bool) -> Iterator[None]:
        self._due, self._prints = time.monotonic() + _QUIET_SECONDS, in_cell
        try:
            yield
        finally:
            width, self.text, self._due = len(self.text or ""), None, math.inf
            if width and in_cell:
                print(f"\r{'':{width}}\r", end="", flush=True)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def say(self, text: str) -> None:
        self.text, self._due = text.ljust(len(self.text or "")), time.monotonic() + _EVERY_SECONDS
        if self._prints:
            print(f"\r{self.text}", end="", flush=True)
