"""Finding the GPU arrays behind each variable, traceback and output.

The walk follows the garbage collector's own references, so it runs none of the user's code.
Roots take turns, so that one huge list cannot use up the time that the others need.
"""

from __future__ import annotations

import collections
import gc
import itertools
import logging
import sys
import time
import types
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from .. import faults, introspect
from ..frameworks import LIBRARIES
from ..frameworks.base import Block, Framework
from ..protocol import PartKind
from ..shell import Shell
from . import retained

VARIABLE: Final = "variable"
TRACEBACK: Final = "traceback"
OUTPUT: Final = "output"
BUDGET_SECONDS = 1.4

Key = tuple[int, Hashable]  # a block's GPU and its key there

_BATCH = 2000  # objects
_SLICE_SECONDS = 0.01
_MOST_ATTRIBUTES = 200
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_LEAVES = (str, bytes, int, float, complex, type(None), type, types.ModuleType, types.CodeType)
_LEAF, _SEQUENCE, _OTHER = object(), object(), object()


@dataclass(eq=False)
class Root:
    """Something that the user can name or drop, and the memory that it keeps alive."""

    kind: PartKind
    label: str
    value: Any
    name: str = ""  # of the variable
    blocks: dict[Key, Block] = field(default_factory=dict)
    has_graph: bool = False
    pool: str = ""  # the framework that keeps this memory even once it is released


@dataclass
class Findings:
    roots: list[Root]  # those with GPU memory. Shared memory belongs to the first that has it.
    skipped: list[str]

    def owned(self) -> list[tuple[Root, list[Block]]]:
        """Each root with the blocks that no earlier one holds."""
        taken: set[Key] = set()
        result = []
        for root in self.roots:
            if blocks := [block for key, block in root.blocks.items() if key not in taken]:
                result.append((root, blocks))
                taken.update(root.blocks)
        return result

    def notes(self) -> list[str]:
        if not self.skipped:
            return []
        return [f"Time ran out, so the search skipped part of {listed(self.skipped, most=5)}."]


def listed(names: list[str], *, most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _ownership_order(root: Root) -> tuple[int, int, int]:
    """Who owns shared memory: a model before its optimizer, and a tensor before a view of it."""
    blocks = root.blocks.values()
    size, viewed = sum(each.bytes for each in blocks), sum(each.viewed for each in blocks)
    return (VARIABLE, OUTPUT, TRACEBACK).index(root.kind), size, -min(size, viewed)


class _Search:
    def __init__(
        self, shell: Shell, array_types: dict[Framework, tuple[type, ...]], seconds: float
    ) -> None:
        self._deadline = time.monotonic() + seconds
        self._array_types = array_types
        # By the class's id, since hashing a class can run its metaclass's code.
        self._kinds: dict[int, object] = {id(list): _SEQUENCE, id(tuple): _SEQUENCE}
        self._storage: dict[int, dict[str, Any]] = {}
        # These refer to every variable, so the walk stops at them.
        namespaces = [
            shell,
            shell.displayhook,
            shell.history_manager,
            getattr(shell, "kernel", None),
        ]
        namespaces += [shell.user_ns, shell.user_global_ns, shell.user_ns_hidden]
        namespaces += [*retained.script_namespaces(shell), *introspect.module_globals().values()]
        self._barriers = set(map(id, namespaces))
        loops = [sys.modules["asyncio"].AbstractEventLoop] if "asyncio" in sys.modules else []
        self._leaves: tuple[type, ...] = (*_LEAVES, logging.Logger, *loops)

    def run(self, hidden: list[Root], variables: Mapping[str, object]) -> Findings:
        unread = iter(self._in_order_of_promise(variables))
        fresh = itertools.chain(
            ((root, root.value) for root in hidden),
            (piece for name in unread for piece in self._pieces(name, variables[name])),
        )
        roots: list[Root] = []
        waiting: collections.deque[tuple[Root, Iterator[bool]]] = collections.deque()
        begun: list[Root] = []  # the latest, whose variable may have more pieces

        def begin() -> bool:
            for root, start in fresh:
                begun[:] = [root]
                walk = self._walk(root, start)
                if more := next(walk, False):
                    waiting.append((root, walk))
                if more or root.blocks:
                    roots.append(root)
                return True
            begun.clear()
            return False

        def resume() -> bool:
            if waiting:
                root, walk = waiting.popleft()
                if next(walk, False):
                    waiting.append((root, walk))
            return bool(waiting)

        for step in itertools.cycle((begin, resume)):
            until = time.monotonic() + _SLICE_SECONDS
            while step() and time.monotonic() < until:
                pass
            if not (begun or waiting) or time.monotonic() > self._deadline:
                break
        unfinished = (root.name or root.label for root in (*(r for r, _ in waiting), *begun))
        skipped = [*dict.fromkeys(unfinished), *unread]
        return Findings(
            sorted((root for root in roots if root.blocks), key=_ownership_order), skipped
        )

    def _in_order_of_promise(self, variables: Mapping[str, object]) -> list[str]:
        """The names of arrays, then of models and the like, then of the rest."""
        arrays: list[str] = []
        models: list[str] = []
        rest: list[str] = []
        lists: dict[int, list[str]] = {}
        for name, value in variables.items():
            names = lists.get(id(type(value)))
            if names is None:
                cls = type(value)
                if isinstance(kind := self._kind(cls), Framework):
                    names = arrays
                elif kind is _LEAF and not introspect.is_subclass(cls, (type,)):
                    names = []
                else:
                    names = models if _from_library(cls) else rest
                lists[id(cls)] = names
            names.append(name)
        return arrays + models + rest

    def _pieces(self, name: str, value: object) -> Iterator[tuple[Root, object]]:
        """A variable under the labels that tell its user most, each with where to start."""
        cls = type(value)
        for key, item in self._attributes(value).items():
            if self._kind(type(item)) is not _LEAF:
                yield Root(VARIABLE, _label(f"{name}.{key}", item), value, name), item
        if self._kind(cls) is not _LEAF:
            yield Root(VARIABLE, _label(name, value), value, name), value

    def _attributes(self, value: Any) -> Mapping[str, object]:
        cls = type(value)
        if id(cls) not in self._storage:
            plain = self._kind(cls) is _OTHER and not _from_library(cls)
            self._storage[id(cls)] = introspect.storage(cls) if plain else {}
        if type.__subclasscheck__(type, cls) and introspect.package(value) == "__main__":
            members = introspect.read(type, "__dict__", value).copy()
            return {key: item for key, item in members.items() if type(key) is str}
        return introspect.attributes(value, self._storage[id(cls)], _MOST_ATTRIBUTES)

    def _kind(self, cls: type) -> object:
        kind = self._kinds.get(id(cls))
        if kind is None:
            kind = _LEAF if introspect.is_subclass(cls, self._leaves) else _OTHER
            for framework, array_types in self._array_types.items():
                if introspect.is_subclass(cls, array_types):
                    kind = framework
            self._kinds[id(cls)] = kind
        return kind

    def _walk(self, root: Root, start: object) -> Iterator[bool]:
        """Collect the root's blocks, and yield True after each batch that leaves work."""
        kinds, barriers = self._kinds, self._barriers
        # An attribute does not lead back to its owner. The values keep their ids from being reused.
        seen: dict[int, object] = {} if start is root.value else {id(root.value): root.value}
        nodes: dict[int, object] = {}
        streams: list[Iterator[Any]] = [iter([start])]
        work = 0
        while streams:
            batch = list(itertools.islice(streams[-1], _BATCH))
            if len(batch) < _BATCH:
                streams.pop()
            opened = []
            for item in batch:
                kind = kinds.get(id(type(item))) or self._kind(type(item))
                if kind is _LEAF or id(item) in seen or id(item) in barriers:
                    continue
                seen[id(item)] = item
                if kind is _SEQUENCE and len(item) > _BATCH:
                    streams.append(iter(item))
                    continue
                opened.append(item)
                if isinstance(kind, Framework) and _collect(root, kind, item):
                    streams.append(kind.graph(item, nodes))
            if found := gc.get_referents(*opened):
                streams.append(iter(found))
            root.has_graph |= bool(nodes)
            work += len(batch) + 10
            if streams and work >= _BATCH:
                work = 0
                yield True


def _from_library(cls: type) -> bool:
    return any(introspect.package(base) in LIBRARIES for base in introspect.ancestors(cls))


def _label(name: str, value: object) -> str:
    return f"{name}[...]" if introspect.is_subclass(type(value), _CONTAINERS) else name


def _collect(root: Root, framework: Framework, array: object) -> bool:
    """Add an array's memory to a root. Return whether there is a graph behind it to follow."""
    try:
        blocks = list(framework.blocks(array))
    except Exception as error:  # a wrapper has no memory of its own to show
        faults.record(f"finding the memory of a {framework.title} array", error)
        return False
    for block in blocks:
        key = block.ordinal, block.key
        if known := root.blocks.get(key):
            root.blocks[key] = known._replace(
                bytes=max(known.bytes, block.bytes), viewed=known.viewed + block.viewed
            )
        elif block.bytes:
            root.blocks[key] = block
        if framework.keeps_pool:
            root.pool = framework.title
        root.has_graph |= block.has_graph
    # A loss that was moved to the CPU has no block, and keeps its graph all the same.
    return not blocks or blocks[0].has_graph


def _hidden_roots(shell: Shell) -> list[Root]:
    return [
        *(Root(TRACEBACK, each.label, each) for each in retained.failures(shell)),
        *(Root(OUTPUT, label, value) for label, value in retained.outputs(shell)),
    ]


def search(
    shell: Shell,
    frameworks: list[Framework],
    variables: Mapping[str, object] | None = None,
    *,
    hidden: bool = True,
    seconds: float = BUDGET_SECONDS,
) -> Findings:
    """Search some variables, or else all, and with `hidden` the tracebacks and outputs too.

    The result refers to the user's objects: do not keep it.
    """
    array_types = {}
    for framework in frameworks:
        with faults.contained(f"finding {framework.title}'s array types"):
            if framework.started():
                array_types[framework] = framework.array_types()
    if not array_types:
        return Findings([], [])
    collecting = gc.isenabled()
    gc.disable()  # a collection would spend the budget, and run the user's finalizers
    try:
        return _Search(shell, array_types, seconds).run(
            _hidden_roots(shell) if hidden else [],
            retained.variables(shell) if variables is None else variables,
        )
    finally:
        if collecting:
            gc.enable()
