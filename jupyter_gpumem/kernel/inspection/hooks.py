"""Where a model's hooks store what they see."""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from typing import Any

from .. import introspect
from . import paths
from .paths import Place


class Stores:
    def __init__(self, hooks: list[object]) -> None:
        self.containers: list[Any] = []
        self.places: list[Place] = []  # the attributes and closure cells that a hook assigns to
        self.assigned: set[str] = set()  # the names of the attributes that a hook assigns to
        self._members = paths.Members()
        self._seen: set[int] = set()
        for hook in hooks:
            self._visit(hook, 3)

    def values(self) -> list[object]:
        return [*self.containers, *(place.value for place in self.places)]

    def clear(self) -> None:
        """The hooks stay, and go on storing."""
        for container in self.containers:
            container.clear()
        for place in self.places:
            object.__setattr__(place.owner, str(place.key), None)

    def _visit(self, value: Any, depth: int) -> None:
        cls = type(value)
        if id(value) in self._seen or not depth:
            return
        self._seen.add(id(value))
        inner: list[object] = []
        if paths.is_one_of(value, paths.CONTAINERS):
            self.containers.append(value)
        elif cls is types.FunctionType:
            inner = self._of_function(value)
        elif cls is types.MethodType:
            inner = [value.__func__, value.__self__]
        elif cls is functools.partial:
            inner = [value.func, *value.args, *value.keywords.values()]
        elif paths.is_users_class(cls):
            self._visit(introspect.read(type, "__dict__", cls).get("__call__"), depth)
            attributes = self._members.attributes(value)
            for suffix, item in attributes.items():
                if suffix[1:] in self.assigned and not paths.is_one_of(item, paths.CONTAINERS):
                    self.places.append(Place(item, value, suffix[1:]))
            inner = list(attributes.values())
        for each in inner:
            self._visit(each, depth - 1)

    def _of_function(self, function: types.FunctionType) -> list[object]:
        used: dict[str, set[str]] = {
            "STORE_ATTR": set(),
            "STORE_DEREF": set(),
            "LOAD_GLOBAL": set(),
        }
        for instruction in dis.get_instructions(function):
            if instruction.opname in used:
                used[instruction.opname].add(instruction.argval)
        self.assigned |= used["STORE_ATTR"]
        found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if function.__module__ == "__main__":
            named = (function.__globals__.get(name) for name in used["LOAD_GLOBAL"])
            found += [each for each in named if paths.is_one_of(each, paths.CONTAINERS)]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it is still empty
                if name in used["STORE_DEREF"]:
                    self.places.append(Place(cell.cell_contents, cell, "cell_contents"))
                found.append(cell.cell_contents)
        return found
