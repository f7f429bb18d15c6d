"""A description of objects from which copies can be built, with other arrays in them.

It is a pickle that runs none of the user's code. The user's own functions, classes and modules
are copied too, so a copy's code reads and writes the copy's globals. It keeps no array alive.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import enum
import functools
import io
import pathlib
import pickle
import re
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from . import collector, introspect
from .stand_ins import Absent, CannotReplayError, Silent

_MOST_ITEMS = 2000  # a longer container is data, unless it has arrays
_ATOMS = frozenset(map(id, (type(None), bool, int, float, str, bytes, complex)))
_BASES: tuple[Any, ...] = (collections.OrderedDict, collections.defaultdict, dict, list, tuple)
_SIZED = (*_BASES, set, frozenset, collections.deque)
_UNCHANGING = (
    *(int, float, str, bytes, enum.Enum, pathlib.PurePath, re.Pattern, range, type(...)),
    *(types.CodeType, types.MappingProxyType, types.GenericAlias, types.MethodWrapperType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
)
_PICKLE_THEMSELVES = {"builtins", "collections", "datetime", "functools", "itertools", "numpy"}
_PICKLE_THEMSELVES |= {"operator", "random", "types"}
_REPORTERS = {"IPython", "_thread", "comet_ml", "ipykernel", "ipywidgets", "logging", "matplotlib"}
_REPORTERS |= {"mlflow", "neptune", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"}
_CACHED = type(functools.lru_cache(len))
_NOT_MEMBERS = {"__dict__", "__weakref__", "_abc_impl", "__abstractmethods__"}


class Shared(NamedTuple):
    """An object that each copy gets as it is."""

    value: object


class Scope(NamedTuple):
    """A module's globals, of which a copy has only the given names. It is built as a module."""

    namespace: Mapping[str, Any]
    values: dict[str, Any]


class Blueprint:
    def __init__(
        self,
        value: object,
        describe: Callable[[Any], object],
        is_users: Callable[[object], bool],
        left_out: Iterable[object] = (),
        seconds: float = 10,
    ) -> None:
        """`describe` gives what stands for an array or a library's own object, or else None."""
        file = io.BytesIO()
        writer = _Writer(file, describe, is_users, time.thread_time() + seconds)
        for each in left_out:
            writer.note(each, Shared(Absent(introspect.class_name(each))))
        try:
            with collector.paused():  # one full collection could spend all the time
                writer.dump(value)
        except (pickle.PicklingError, RecursionError, TypeError) as error:
            raise CannotReplayError(f"its objects cannot be copied: {error}") from None
        self._data, self.table = file.getvalue(), writer.table

    def build(self, make: Callable[[Any], object]) -> tuple[Any, list[Any]]:
        """A copy, and all the objects in it. `make` turns a description into an array."""
        reader = _Reader(io.BytesIO(self._data))
        reader.table, reader.make, reader.made = self.table, make, {}
        return reader.load(), list(reader.memo.copy().values())


class _Reader(pickle.Unpickler):
    table: list[Any]
    make: Callable[[Any], object]
    made: dict[int, object]

    def persistent_load(self, index: int) -> object:
        if index not in self.made:
            entry = self.table[index]
            self.made[index] = entry.value if type(entry) is Shared else self.make(entry)
        return self.made[index]


class _Writer(pickle.Pickler):
    def __init__(
        self,
        file: io.BytesIO,
        describe: Callable[[Any], object],
        is_users: Callable[[object], bool],
        deadline: float,
    ) -> None:
        super().__init__(file, protocol=4)
        self.table: list[object] = []
        self._describe, self._is_users, self._deadline = describe, is_users, deadline
        self._noted: dict[int, tuple[int, object]] = {}  # with the object, so that its id lasts
        self._modules: dict[int, _Module] = {}

    def note(self, value: object, entry: object) -> int:
        self._noted[id(value)] = len(self.table), value
        self.table.append(entry)
        return len(self.table) - 1

    def persistent_id(self, value: Any) -> int | None:
        cls = type(value)
        if id(cls) in _ATOMS:
            return None
        if known := self._noted.get(id(value)):
            return known[0]
        if (cls is dict or cls is tuple or cls is list or cls is set) and len(value) < 20:
            return None
        if time.thread_time() > self._deadline:
            raise CannotReplayError("it reaches too many objects to copy")
        entry = self._entry(value, cls)
        return None if entry is None else self.note(value, entry)

    def _entry(self, value: Any, cls: type) -> object:
        """What stands for an object that is not copied."""
        if cls in (Shared, Scope, _Module):
            return value if cls is Shared else None
        if (described := self._describe(value)) is not None:
            return described
        if base := next((each for each in _SIZED if introspect.is_subclass(cls, (each,))), None):
            length, first = base.__len__(value), next(base.__iter__(value), None)
            is_data = length > _MOST_ITEMS and self._describe(first) is None
            is_globals = cls is dict and "__builtins__" in value
            return (
                Shared(Absent(f"long {base.__name__}", length)) if is_data or is_globals else None
            )
        if introspect.is_subclass(cls, (type,)):
            return None if self._is_copied_class(value) else Shared(value)
        if introspect.is_subclass(cls, (types.ModuleType,)):
            name = introspect.read(types.ModuleType, "__dict__", value).get("__name__")
            if str(name).partition(".")[0] in _REPORTERS:
                return Shared(Silent())
            return None if self._is_users(name) and name != "__main__" else Shared(value)
        if cls is types.FunctionType:
            is_own = value.__closure__ or self._is_users(value.__globals__.get("__name__"))
            return None if is_own else Shared(value)
        if cls is types.BuiltinFunctionType:
            is_free = value.__self__ is None or isinstance(value.__self__, (type, types.ModuleType))
            return Shared(value) if is_free else None
        if cls is _CACHED:
            return None if self._is_users(value.__module__) else Shared(value)
        if cls in _REDUCERS:
            return None
        return self._instance_entry(value, cls)

    def _instance_entry(self, value: Any, cls: type) -> object:
        package = introspect.package(cls)
        if introspect.is_subclass(cls, _UNCHANGING) or package in ("typing", "dataclasses"):
            return Shared(value)
        if package in _REPORTERS or issubclass(cls, io.IOBase):
            return Shared(Silent())
        if _is_plain(cls):
            if hasattr(cls, "__del__"):  # a copy's would close or delete what the original has
                return Shared(Silent())
            is_sentinel = not attributes(value) and not self._is_copied_class(cls)
            return Shared(value) if is_sentinel else None
        if package in _PICKLE_THEMSELVES:
            with contextlib.suppress(TypeError):
                return None if isinstance(value.__reduce_ex__(4), tuple) else Shared(value)
        return Shared(Absent(introspect.class_name(value)))

    def _is_copied_class(self, cls: type) -> bool:
        members = introspect.read(type, "__dict__", cls)
        is_simple = type(cls) in (type, abc.ABCMeta) and not members.get("__slots__")
        return is_simple and self._is_users(members.get("__module__")) and _is_plain(cls)

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is _Module:
            return types.ModuleType, (value.name,)
        if cls is Scope:
            return _same, (self._module(value.namespace),), value.values, None, None, _fill
        if cls is types.ModuleType:
            members = {name: each for name, each in vars(value).items() if name[:2] != "__"}
            return self.reducer_override(Scope(vars(value), members))
        if cls is types.FunctionType:
            return self._function(value)
        if introspect.is_subclass(cls, (type,)):
            members = {name: each for name, each in vars(value).items() if name not in _NOT_MEMBERS}
            first = value.__name__, value.__bases__, {"__module__": value.__module__}
            return cls, first, members, None, None, _set_members
        if cls in _REDUCERS:
            return _REDUCERS[cls](value)
        base: Any = next((each for each in _BASES if introspect.is_subclass(cls, (each,))), object)
        if base is cls or (base is object and not _is_plain(cls)):
            return NotImplemented
        items = list(base.items(value)) if issubclass(base, dict) else None
        items = list(base.__iter__(value)) if base in (list, tuple) else items
        blank = (base, cls, items) if base is tuple else (base, cls)
        state = base, None if base is tuple else items, attributes(value)
        return _blank, blank, state, None, None, _restore

    def _module(self, namespace: Mapping[str, Any]) -> _Module:
        return self._modules.setdefault(id(namespace), _Module(str(namespace.get("__name__"))))

    def _function(self, function: types.FunctionType) -> Any:
        namespace, code = function.__globals__, function.__code__
        is_own = self._is_users(namespace.get("__name__"))
        used = {name: namespace[name] for name in names_in(code) if is_own and name in namespace}
        members = {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__")}
        members |= {"__name__": function.__name__, **vars(function)}
        home = self._module(namespace) if is_own else Shared(namespace)
        state = members, Scope(namespace, used) if is_own else None
        return _function, (code, home, function.__closure__), state, None, None, _finish_function


class _Module:
    def __init__(self, name: str) -> None:
        self.name = name


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from names_in(inner) if type(inner) is types.CodeType else ()


def _is_plain(cls: type) -> bool:
    """Whether its instances are nothing but their attributes."""
    members = [introspect.read(type, "__dict__", each) for each in introspect.ancestors(cls)[:-1]]
    return all(
        "__module__" in own and type(own.get("__new__")) is not types.BuiltinFunctionType
        for own in members
    )


def attributes(value: object) -> list[tuple[str, object]]:
    found: list[tuple[str, object]] = []
    with contextlib.suppress(AttributeError):
        found += object.__getattribute__(value, "__dict__").items()
    for base in introspect.ancestors(type(value)):
        members = introspect.read(type, "__dict__", base)
        has_slots = "__slots__" in members or base is collections.defaultdict
        for name, slot in members.items() if has_slots else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found.append((name, slot.__get__(value)))
    return found


def _same(value: object) -> object:
    return value


def _blank(base: Any, cls: type, *contents: object) -> object:
    return base.__new__(cls, *contents)


def _restore(value: Any, state: tuple[Any, Any, list[tuple[str, object]]]) -> None:
    base, items, members = state
    for item in items or ():
        list.append(value, item) if base is list else base.__setitem__(value, *item)
    for name, each in members:
        slot = getattr(type(value), name, None) if hasattr(type(value), name) else None
        if type(slot) is types.MemberDescriptorType:
            slot.__set__(value, each)
        else:
            object.__getattribute__(value, "__dict__")[name] = each


def _fill(module: types.ModuleType, values: dict[str, Any]) -> None:
    vars(module).update(values)


def _set_members(owner: object, members: dict[str, Any]) -> None:
    for name, each in members.items():
        setattr(owner, name, each)


def _function(code: types.CodeType, home: Any, closure: Any) -> types.FunctionType:
    namespace = vars(home) if type(home) is types.ModuleType else home
    namespace.setdefault("__builtins__", __builtins__)
    return types.FunctionType(code, namespace, closure=closure)


def _finish_function(function: object, state: tuple[dict[str, Any], object]) -> None:
    _set_members(function, state[0])


def _cell(cell: Any) -> Any:
    with contextlib.suppress(ValueError):
        return types.CellType, (), {"cell_contents": cell.cell_contents}, None, None, _set_members
    return types.CellType, ()


def _cached(function: Any) -> Any:
    return functools.lru_cache(function)


_REDUCERS: dict[type, Callable[[Any], Any]] = {
    types.CellType: _cell,
    types.MethodType: lambda method: (types.MethodType, (method.__func__, method.__self__)),
    weakref.ref: lambda ref: (weakref.ref, (Silent if ref() is None else ref(),)),
    property: lambda each: (property, (each.fget, each.fset, each.fdel)),
    staticmethod: lambda each: (staticmethod, (each.__func__,)),
    classmethod: lambda each: (classmethod, (each.__func__,)),
    _CACHED: lambda each: (_cached, (each.__wrapped__,)),
}
