"""What takes the place of an object that a replay must not touch, or cannot copy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn


class CannotReplayError(Exception):
    """Its text completes the sentence "The step cannot be replayed, since ..."."""


class Silent:
    """In place of a file, a logger or a progress bar. It takes any call, and does nothing."""

    def __getattr__(self, name: str) -> Silent:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: Any, **keywords: Any) -> Silent:
        return self

    def __enter__(self) -> Silent:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class Absent:
    """In place of a data set, an iterator or a compiled object. Using it ends the replay."""

    def __init__(self, kind: str, length: int = 1) -> None:
        self._kind, self._length = kind, length

    def __len__(self) -> int:
        return self._length

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise CannotReplayError(f"it uses a {self._kind}, which cannot be copied")

    __getitem__ = __setitem__ = __iter__ = __next__ = __call__
