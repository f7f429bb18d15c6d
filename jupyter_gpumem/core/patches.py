"""The one way in which this package changes another library. docs/architecture.md lists each."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def replace(owner: object, name: str, value: object) -> None:
    setattr(owner, name, value)


@contextlib.contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute for a while, if this release of the library has it."""
    with contextlib.ExitStack() as stack:
        if hasattr(owner, name):
            stack.callback(replace, owner, name, getattr(owner, name))
            replace(owner, name, value)
        yield


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> Any:
    """Have calls of a function or method go to `wrapper(original, ...)`. Return the original."""
    original = getattr(owner, name)

    def call(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        return wrapper(original, *arguments, **keywords)

    async def call_and_wait(*arguments: Any, **keywords: Any) -> Any:
        return await wrapper(original, *arguments, **keywords)

    patched = call_and_wait if inspect.iscoroutinefunction(wrapper) else call
    replace(owner, name, functools.wraps(original)(patched))
    return original


class _Watcher:
    """A finder that lets the real finders answer, and follows the module's execution."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._asking = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._asking:  # other import hooks delegate as this one does
            return None
        self._asking = True
        try:
            answers = (
                finder.find_spec(name, path, target)
                for finder in list(sys.meta_path)
                if hasattr(finder, "find_spec")
            )
            spec = next(filter(None, answers), None)
        finally:
            self._asking = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._name and self in sys.meta_path:
            # A new list, since another thread's import may be walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._callback()


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Call back once the top-level module `name` has been imported. The callback must not raise."""
    sys.meta_path.insert(0, _Watcher(name, callback))
