"""Environment variables that we set, and can put back."""

from __future__ import annotations

import os


def assign(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


class Override:
    """Our value for one variable. Whatever the user puts there later is theirs again."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._ours: str | None = None
        self._theirs: str | None = None

    def theirs(self) -> str | None:
        current = os.environ.get(self.name)
        return self._theirs if self._ours is not None and current == self._ours else current

    def set(self, value: str | None) -> None:
        """Export a value, or with None put back what the user had."""
        self._theirs = self.theirs()
        self._ours = value
        assign(self.name, self._theirs if value is None else value)
