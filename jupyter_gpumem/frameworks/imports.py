"""Running code right after a module is imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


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
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name and self in sys.meta_path:
                # A new list, since another thread's import may be walking the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self._callback()

        loader.exec_module = exec_module


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Call back once the top-level module `name` has been imported. The callback must not raise."""
    sys.meta_path.insert(0, _Watcher(name, callback))
