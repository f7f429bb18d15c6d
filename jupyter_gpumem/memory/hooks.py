"""Where a model's hooks store what they see.

A hook also reads things, such as a list of layer names or a steering vector, so what it can reach
says little. Its source shows what it writes to. Nothing is run: each expression stands for the
objects that it may mean, and one that cannot be followed stands for none.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import itertools
import linecache
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, Union

from ..core import introspect
from ..frameworks import models
from . import paths
from .paths import Place

Meanings = list[Any]
_Definition = Union[ast.FunctionDef, ast.Lambda]
_WRITES = {"add", "append", "appendleft", "extend", "insert", "setdefault", "update"}
_CALL_DEPTH = _RECORD_DEPTH = 3


class Stores:
    def __init__(self, hooks: Iterable[object]) -> None:
        self.containers: dict[int, Any] = {}
        self.keys: dict[int, set[object] | None] = {}  # of each container; None if any may be
        self.places: dict[tuple[int, object], Place] = {}  # attributes and closure cells
        self.assigned: set[str] = set()  # the names of the attributes that a hook assigns to
        for hook in hooks:
            self.call(hook, [], {}, _CALL_DEPTH)

    def values(self) -> list[object]:
        return [*self.containers.values(), *(place.value for place in self.places.values())]

    def clear(self, is_on_gpu: Callable[[object], bool]) -> None:
        """Drop what is stored on the GPU. The hooks stay, and go on storing."""

        def goes(item: object) -> bool:
            return id(item) not in self.containers and is_on_gpu(item)

        rest = functools.partial(_without_gpu_memory, goes, _RECORD_DEPTH)
        for identity, container in self.containers.items():
            if paths.is_one_of(container, paths.MAPPINGS):
                keys = self.keys[identity]
                for key, item in list(container.items()):
                    if keys is None or key in keys:
                        if left := rest(item):
                            container[key] = left[0]
                        else:
                            del container[key]
            else:
                staying = [left for item in container for left in rest(item)]
                container.clear()
                (container.update if type(container) is set else container.extend)(staying)
        for place in self.places.values():
            if goes(place.value):
                object.__setattr__(place.owner, str(place.key), next(iter(rest(place.value)), None))

    def write(self, containers: Meanings, keys: Meanings) -> None:
        for each in containers:
            if paths.is_one_of(each, paths.CONTAINERS):
                self.containers[id(each)] = each
                known = self.keys.get(id(each), set())
                self.keys[id(each)] = {*known, *keys} if keys and known is not None else None

    def call(
        self, callee: Any, given: list[Meanings], named: dict[str, Meanings], depth: int
    ) -> None:
        cls = type(callee)
        if cls is functools.partial:
            fixed = {name: [each] for name, each in callee.keywords.items()}
            self.call(callee.func, [[each] for each in callee.args] + given, fixed | named, depth)
        elif cls is types.MethodType:
            self.call(callee.__func__, [[callee.__self__], *given], named, depth)
        elif cls is types.BuiltinMethodType and callee.__name__ in _WRITES:
            self.write([callee.__self__], [])
        elif cls is types.FunctionType:
            if depth and (definition := _definition(callee.__code__)):
                _Body(self, callee, given, named, depth - 1).generic_visit(definition)
        elif not introspect.is_subclass(cls, models.classes()):
            for method in _attribute(callee, "__call__"):
                if type(method) is types.MethodType:
                    self.call(method, given, named, depth)


class _Body(ast.NodeVisitor):
    """One call of a function."""

    def __init__(
        self,
        stores: Stores,
        function: types.FunctionType,
        given: list[Meanings],
        named: dict[str, Meanings],
        depth: int,
    ) -> None:
        code = function.__code__
        self._stores, self._depth, self._globals = stores, depth, function.__globals__
        self._cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ())))
        self._names: dict[str, Meanings] = {
            **{name: [] for name in (*code.co_varnames, *code.co_cellvars, *self._cells)},
            **{k: [v] for k, v in (defaults | (function.__kwdefaults__ or {})).items()},
            **dict(zip(positional, given)),
            **named,
        }
        for name, cell in self._cells.items():
            with contextlib.suppress(ValueError):  # it is still empty
                self._names[name] = [cell.cell_contents]

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        for target in node.targets:
            self._assign(target, self._meanings(node.value))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.visit(node.value)
            self._assign(node.target, self._meanings(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        """Adding to a list stores something. Adding to a tensor keeps a total, which must stay."""
        self.visit(node.value)
        self._stores.write(self._meanings(node.target), [])

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        callee, given = node.func, [self._meanings(each) for each in node.args]
        if isinstance(callee, ast.Attribute) and callee.attr == "setdefault" and given:
            owners = self._meanings(callee.value)
            if all(paths.is_one_of(each, paths.MAPPINGS) for each in owners):
                return self._stores.write(owners, _keys(given[0]))
        if isinstance(callee, ast.Name) and callee.id == "setattr" and len(given) == 3:
            for name in _keys(given[1]):
                self._set(given[0], str(name))
        named = {each.arg: self._meanings(each.value) for each in node.keywords if each.arg}
        for each in self._meanings(callee):
            self._stores.call(each, given, named, self._depth)
        return None

    def _assign(self, target: ast.expr, meanings: Meanings) -> None:
        if isinstance(target, ast.Name) and target.id in self._cells:
            cell = self._cells[target.id]
            for value in self._names[target.id]:
                self._stores.places[id(cell), ""] = Place(value, cell, "cell_contents")
        elif isinstance(target, ast.Name):
            self._names[target.id] = [*self._names.get(target.id, ()), *meanings]
        elif isinstance(target, ast.Subscript):
            self._stores.write(self._meanings(target.value), _keys(self._meanings(target.slice)))
        elif isinstance(target, ast.Attribute):
            self._set(self._meanings(target.value), target.attr)
        elif isinstance(target, (ast.Tuple, ast.List)):
            for each in target.elts:
                self._assign(each, [])

    def _set(self, owners: Meanings, name: str) -> None:
        self._stores.assigned.add(name)
        for owner in owners:
            place = Place(owner).follow(f".{name}")
            if place and place.owner is owner and not _is_namespace(owner):
                self._stores.places[id(owner), name] = place

    def _meanings(self, node: ast.expr) -> Meanings:
        if isinstance(node, ast.Constant):
            return [node.value]
        if isinstance(node, ast.Name):
            is_global = node.id not in self._names and node.id in self._globals
            return [self._globals[node.id]] if is_global else self._names.get(node.id, [])
        if isinstance(node, ast.Attribute):
            return [v for each in self._meanings(node.value) for v in _attribute(each, node.attr)]
        if isinstance(node, ast.Subscript):
            return self._items(node.value, node.slice)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args:
            is_lookup = node.func.attr in ("get", "setdefault")
            return self._items(node.func.value, node.args[0]) if is_lookup else []
        return []

    def _items(self, container: ast.expr, key: ast.expr) -> Meanings:
        keys, found = _keys(self._meanings(key)), []
        for each in self._meanings(container):
            if keys:
                found += [place.value for key in keys if (place := Place(each).item_at(key))]
            elif paths.is_one_of(each, paths.MAPPINGS):
                found += each.values()
            elif paths.is_one_of(each, paths.SEQUENCES):
                found += itertools.islice(each, paths.MOST_MEMBERS)
        return found


def _without_gpu_memory(goes: Callable[[object], bool], depth: int, item: Any) -> list[object]:
    """A copy of a stored record with its other data, or nothing if it has no other data."""
    if not goes(item):
        return [item]
    rest = functools.partial(_without_gpu_memory, goes, depth - 1)
    if depth and type(item) is dict:
        kept = {key: left for key, value in item.items() for left in rest(value)}
        return [kept] if kept else []
    parts = list(map(rest, item)) if depth and paths.is_one_of(item, (list, tuple)) else []
    return [type(item)(left[0] if left else None for left in parts)] if any(parts) else []


def _keys(meanings: Meanings) -> Meanings:
    """Nothing unless all are plain keys, whose hash runs none of the user's code."""
    return meanings if all(paths.is_one_of(each, (str, int)) for each in meanings) else []


def _is_namespace(value: object) -> bool:
    return introspect.is_subclass(type(value), (type, types.ModuleType))


def _attribute(value: object, name: str) -> Meanings:
    if paths.is_one_of(value, paths.CONTAINERS):
        return [getattr(value, name)] if name in _WRITES and hasattr(value, name) else []
    if type(value) is types.ModuleType:
        module = vars(value).get("__name__")
        if (
            type(module) is not str
            or module not in sys.modules
            or not paths.is_users_module(module)
        ):
            return []
    if place := Place(value).follow(f".{name}"):
        return [place.value]
    for base in introspect.ancestors(type(value)):
        if name in (members := introspect.read(type, "__dict__", base)):
            is_method = type(members[name]) is types.FunctionType
            return [types.MethodType(members[name], value) if is_method else members[name]]
    return []


def _definition(code: types.CodeType) -> _Definition | None:
    """None if its source is not known, or if two lambdas on one line look the same."""
    source = "".join(linecache.getlines(code.co_filename))
    found = _definitions(source).get((code.co_name, code.co_firstlineno), [])
    names = code.co_varnames[: code.co_argcount]
    same = [d for d in found if tuple(a.arg for a in (*d.args.posonlyargs, *d.args.args)) == names]
    return same[0] if len(same) == 1 else None


@functools.lru_cache(maxsize=16)
def _definitions(source: str) -> dict[tuple[str, int], list[_Definition]]:
    found = collections.defaultdict[tuple[str, int], list[_Definition]](list)
    with contextlib.suppress(SyntaxError):  # the file has been edited since its import
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Lambda):
                found["<lambda>", node.lineno].append(node)
            elif isinstance(node, ast.FunctionDef):
                first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                found[node.name, first].append(node)
    return found
