"""The one way in which this package changes another library. docs/architecture.md lists each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Have calls of a function or method go to `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, patched)
