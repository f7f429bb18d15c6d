"""Finding the GPU arrays behind each variable, traceback and output.

The walk follows the garbage collector's own references, so it runs none of the user's code.
Roots take turns, so that one huge list cannot use up the time that the others need.
"""

from __future__ import annotations

import collections
import gc
import time
import types
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from . import history
from .frameworks.base import Block, Framework

VARIABLE, TRACEBACK, OUTPUT = "variable", "traceback", "output"
BUDGET_SECONDS = 1.5

_TURN = 2000  # objects
_MOST_ATTRIBUTES = 200
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_LEAVES = (str, bytes, int, float, complex, type(None), type, types.ModuleType, types.CodeType)
_LIBRARIES = {"torch", "tensorflow", "keras", "tf_keras", "jax", "flax", "paddle", "cupy"}
_LEAF, _FUNCTION, _OTHER = object(), object(), object()


@dataclass(eq=False)
class Root:
    """Something that the user can name or drop, and the memory that it keeps alive."""

    kind: str
    label: str
    name: str = ""  # of the variable
    value: Any = None
    blocks: dict[tuple[int, Hashable], Block] = field(default_factory=dict)


@dataclass
class Findings:
    roots: list[Root]  # those with GPU memory. Shared memory belongs to the first that has it.
    skipped: list[str]

    def owned(self) -> list[tuple[Root, list[Block]]]:
        """Each root with the blocks that no earlier one holds."""
        taken: set[tuple[int, Hashable]] = set()
        result = []
        for root in self.roots:
            if blocks := [block for key, block in root.blocks.items() if key not in taken]:
                result.append((root, blocks))
                taken.update(root.blocks)
        return result

    def notes(self) -> list[str]:
        if not self.skipped:
            return []
        more = f" and {len(self.skipped) - 5:,} more" if len(self.skipped) > 5 else ""
        return [f"Time ran out, so the search skipped part of {', '.join(self.skipped[:5])}{more}."]


def _is(cls: type, bases: tuple[type, ...]) -> bool:
    """issubclass, without any metaclass's say in it."""
    return any(type.__subclasscheck__(base, cls) for base in bases)


def _of_class(cls: type, name: str) -> Any:
    return vars(type)[name].__get__(cls)


def _from_library(cls: type) -> bool:
    modules = (_of_class(base, "__dict__").get("__module__") for base in _of_class(cls, "__mro__"))
    return any(type(name) is str and name.partition(".")[0] in _LIBRARIES for name in modules)


def _attributes(value: object) -> dict[str, object]:
    """What an instance stores in its __dict__ and slots."""
    found: dict[str, object] = {}
    for base in _of_class(type(value), "__mro__"):
        members = _of_class(base, "__dict__")
        for name, member in members.items():
            if name == "__dict__" and type(member) is types.GetSetDescriptorType:
                found.update(
                    item for item in dict.items(member.__get__(value)) if type(item[0]) is str
                )
            elif type(member) is types.MemberDescriptorType and "__slots__" in members:
                try:
                    found[name] = member.__get__(value)
                except AttributeError:  # an empty slot
                    continue
    return found


class _Search:
    def __init__(self, shell: Any, frameworks: list[Framework], seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._shell = shell
        self._array_types = [(each, each.array_types()) for each in frameworks if each.started()]
        self._kinds: dict[int, object] = {}  # by the class's id, since hashing one can run code
        # Through these, everything would lead to everything.
        hubs = (shell, shell.user_ns, shell.user_global_ns, shell.user_ns_hidden)
        self._barriers = {id(hub) for hub in (*hubs, shell.displayhook, shell.history_manager)}
        self._barriers.add(id(getattr(shell, "kernel", None)))

    def run(self, *, variables: bool) -> Findings:
        roots: list[Root] = []
        skipped: list[str] = []
        waiting: collections.deque[tuple[Root, Iterator[bool]]] = collections.deque()

        def take_turn(root: Root, walk: Iterator[bool]) -> None:
            if next(walk, False):
                waiting.append((root, walk))

        def begin(root: Root, starts: list[object], *barriers: object) -> None:
            roots.append(root)
            take_turn(root, self._walk(root, starts, {*map(id, barriers)}))

        if not self._array_types:
            return Findings([], [])
        for failure in history.failures(self._shell):
            name = type(failure.error).__name__ if failure.error is not None else "earlier error"
            begin(Root(TRACEBACK, f"last traceback ({name})", value=failure), list(failure))
        for label, value in history.outputs(self._shell):
            begin(Root(OUTPUT, label, value=value), [value])
        hidden = len(roots)
        names, values = self._variables() if variables else ([], {})
        for position, name in enumerate(names):
            if time.monotonic() > self._deadline:
                skipped = names[position:]
                break
            value = values[name]
            for label, starts in self._pieces(name, value):
                barriers = () if starts and starts[0] is value else (value,)
                begin(Root(VARIABLE, label, name, value), starts, *barriers)
        while waiting and time.monotonic() < self._deadline:
            take_turn(*waiting.popleft())
        skipped[:0] = dict.fromkeys(root.name or root.label for root, _ in waiting)
        return Findings([root for root in roots[hidden:] + roots[:hidden] if root.blocks], skipped)

    def _variables(self) -> tuple[list[str], dict[str, object]]:
        """The names worth a look: arrays, then models and the like, then the rest."""
        values = history.variables(self._shell)
        ranked: tuple[list[str], ...] = ([], [], [], [])
        ranks: dict[int, int] = {}
        for name, value in values.items():
            rank = ranks.get(id(type(value)))
            if rank is None:
                cls = type(value)
                kind = self._kind(cls)
                if kind is _LEAF:
                    rank = 3
                else:
                    rank = 0 if isinstance(kind, Framework) else 1 if _from_library(cls) else 2
                ranks[id(cls)] = rank
            ranked[rank].append(name)
        return ranked[0] + ranked[1] + ranked[2], values

    def _pieces(self, name: str, value: object) -> list[tuple[str, list[object]]]:
        """A variable under the labels that tell its user most."""
        cls = type(value)
        if _is(cls, _CONTAINERS):
            return [(f"{name}[...]", [value])]
        if self._kind(cls) is not _OTHER or _from_library(cls):
            return [(name, [value])]
        attributes = _attributes(value)
        if len(attributes) > _MOST_ATTRIBUTES:
            attributes = {}
        return [
            *(
                (f"{name}.{key}" + ("[...]" if _is(type(item), _CONTAINERS) else ""), [item])
                for key, item in attributes.items()
                if self._kind(type(item)) is not _LEAF
            ),
            (name, [value]),
        ]

    def _kind(self, cls: type) -> object:
        kind = self._kinds.get(id(cls))
        if kind is None:
            kind = (
                _LEAF if _is(cls, _LEAVES) else _FUNCTION if cls is types.FunctionType else _OTHER
            )
            for framework, array_types in self._array_types:
                if _is(cls, array_types):
                    kind = framework
            self._kinds[id(cls)] = kind
        return kind

    def _walk(self, root: Root, pending: list[Any], seen: set[int]) -> Iterator[bool]:
        """Collect the root's blocks, and yield True after each turn that leaves work."""
        kinds, barriers = self._kinds, self._barriers
        while True:
            batch, opened = pending[-_TURN:], []
            del pending[-_TURN:]
            for item in batch:
                kind = kinds.get(id(type(item))) or self._kind(type(item))
                if kind is _LEAF or id(item) in seen or id(item) in barriers:
                    continue
                seen.add(id(item))
                if kind is _OTHER:
                    opened.append(item)
                elif kind is _FUNCTION:  # not its globals, which are a module's
                    pending += (item.__closure__, item.__defaults__, item.__kwdefaults__)
                elif isinstance(kind, Framework):
                    _collect(root, kind, item)
            pending += gc.get_referents(*opened)
            if not pending:
                return
            if len(seen) > _TURN or len(batch) == _TURN:
                yield True


def _collect(root: Root, framework: Framework, array: object) -> None:
    try:
        blocks = list(framework.blocks(array))
    except Exception:  # an array with no memory of its own to show, such as a wrapper or a fake
        return
    for block in blocks:
        key = block.ordinal, block.key
        if known := root.blocks.get(key):
            root.blocks[key] = known._replace(
                bytes=max(known.bytes, block.bytes),
                viewed=known.viewed + block.viewed,
                has_graph=known.has_graph or block.has_graph,
            )
        elif block.bytes:
            root.blocks[key] = block


def search(
    shell: Any,
    frameworks: list[Framework],
    *,
    variables: bool = True,
    seconds: float = BUDGET_SECONDS,
) -> Findings:
    """Search the shell. The result refers to the user's objects: do not keep it."""
    collecting = gc.isenabled()
    gc.disable()  # a collection would spend the budget, and run the user's finalizers
    try:
        return _Search(shell, frameworks, seconds).run(variables=variables)
    finally:
        if collecting:
            gc.enable()
