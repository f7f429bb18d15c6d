"""Letting go of memory without losing work.

Each step that touches the user's objects is a function of its own, so that no local variable
keeps one alive through the collection, or through the traceback of a refusal.
"""

from __future__ import annotations

import contextlib
import difflib
import gc
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from .. import introspect
from ..context import Context
from ..frameworks import LIBRARIES
from ..frameworks.base import Framework
from ..protocol import Kept, Release
from ..shell import Shell
from ..sizes import MIB, format_bytes
from . import retained
from .meter import Meter
from .oom import out_of_memory
from .search import (
    BUDGET_SECONDS,
    OUTPUT,
    TRACEBACK,
    VARIABLE,
    Findings,
    Key,
    Root,
    listed,
    search,
)


class _Deleted(NamedTuple):
    name: str
    sizes: dict[Key, int]
    reference: weakref.ref[object] | None


def trim(context: Context) -> Release:
    return Meter(context.frameworks, context.read_gpus).release()


def free(context: Context, names: Sequence[str] = (), all: bool = False) -> Release:
    shell = context.shell
    if mistake := _mistake(shell, names):
        raise ValueError(f"{mistake}; nothing was changed")
    # Whoever confirmed `all` had not seen what the cell that ran in between has left.
    spared = retained.left_by_last_cell(shell) if context.waited_for_a_cell else set()
    notes: list[str] = []  # each step adds its note before it drops anything
    try:
        return _free(context, names, notes, spared if all else None)
    except KeyboardInterrupt:
        gone = [name for name in dict.fromkeys(names) if name not in shell.user_ns]
        done = [f"Deleted {', '.join(gone)}." if gone else "No variable was deleted."]
        raise KeyboardInterrupt(" ".join(dict.fromkeys(done + notes))) from None


def _free(
    context: Context, names: Sequence[str], notes: list[str], spared: set[int] | None
) -> Release:
    """With `spared`, all tracebacks and outputs go but those that have one of these ids."""
    shell, frameworks = context.shell, context.frameworks
    meter = Meter(frameworks, context.read_gpus)
    _drop_oom_traceback(shell, frameworks, notes)
    deleted = _delete(shell, frameworks, names) if names else []
    if deleted:
        notes.append(f"Deleted {', '.join(each.name for each in deleted)}.")
    if spared is not None:
        _drop_history(shell, frameworks, spared, notes)
    gc.collect()
    release = meter.release()
    remaining = _search(shell, frameworks, always=any(each.sizes for each in deleted))
    notes += _survivors(shell, frameworks, deleted, remaining, meter.no_longer_in_use())
    release["notes"] = notes + release["notes"] + remaining.notes()
    release["kept"] = _kept(remaining)
    return release


def pinned_by_traceback(context: Context) -> int:
    """The bytes that only an out-of-memory traceback keeps alive, or 0 if under 1 MiB."""
    shell, frameworks = context.shell, context.frameworks
    sizes: dict[Key, int] = {}
    elsewhere: set[Key] = set()
    for root in _search(shell, frameworks, seconds=0.5).roots:
        if root.kind == TRACEBACK and out_of_memory(root.value.error, frameworks):
            sizes.update((key, block.bytes) for key, block in root.blocks.items())
        else:
            elsewhere.update(root.blocks)
    pinned = sum(size for key, size in sizes.items() if key not in elsewhere)
    return pinned if pinned >= MIB else 0


def _search(
    shell: Shell,
    frameworks: list[Framework],
    *,
    always: bool = False,
    seconds: float = BUDGET_SECONDS,
) -> Findings:
    """Search the variables only if there is something to compare them with."""
    if not always and not (hidden := search(shell, frameworks, {}, seconds=seconds)).roots:
        return hidden
    return search(shell, frameworks, seconds=seconds)


def _mistake(shell: Shell, names: Sequence[str]) -> str | None:
    known = retained.variables(shell) if names else {}
    for name in names:
        if name in known:
            continue
        if retained.is_output_name(name):
            return f"{name} belongs to the output history, which goes with `%gpumem free --all`"
        close = difflib.get_close_matches(name, list(known)[-1000:], n=1)
        return f"there is no variable {name!r}" + (f" (did you mean {close[0]}?)" if close else "")
    return None


def _drop_oom_traceback(shell: Shell, frameworks: list[Framework], notes: list[str]) -> None:
    failures = [each for each in retained.failures(shell) if out_of_memory(each.error, frameworks)]
    if failures:
        notes.append("Dropped the out-of-memory traceback, so %debug for it is gone.")
    for failure in failures:
        retained.forget_failure(shell, failure)


def _delete(shell: Shell, frameworks: list[Framework], names: Sequence[str]) -> list[_Deleted]:
    values = {name: shell.user_ns[name] for name in names}
    roots = search(shell, frameworks, values, hidden=False).roots
    deleted = []
    for name, value in values.items():
        blocks = [root.blocks for root in roots if root.name == name]
        sizes = {key: block.bytes for each in blocks for key, block in each.items()}
        reference = None
        retained.forget_variable(shell, name)
        if sizes:
            retained.forget_outputs(shell, [value])
            with contextlib.suppress(TypeError):
                reference = weakref.ref(value)
        deleted.append(_Deleted(name, sizes, reference))
    return deleted


def _unnamed(findings: Findings) -> list[Root]:
    """The tracebacks and outputs that hold GPU memory which no variable holds."""
    named = {key for root in findings.roots if root.kind == VARIABLE for key in root.blocks}
    return [root for root in findings.roots if not named.issuperset(root.blocks)]


def _drop_history(
    shell: Shell, frameworks: list[Framework], spared: set[int], notes: list[str]
) -> None:
    dropped = [
        root
        for root in _unnamed(_search(shell, frameworks))
        if id(root.value.error if root.kind == TRACEBACK else root.value) not in spared
    ]
    failures = [root.value for root in dropped if root.kind == TRACEBACK]
    if dropped:
        debug = " %debug for the traceback is gone." if failures else ""
        notes.append(f"Dropped {listed([root.label for root in dropped])}.{debug}")
    retained.forget_outputs(shell, [root.value for root in dropped if root.kind == OUTPUT])
    for failure in failures:
        retained.forget_failure(shell, failure)


def _kept(findings: Findings) -> list[Kept]:
    """All that `all` would drop. What only shares another's memory is listed with it."""
    sizes = {root: sum(block.bytes for block in blocks) for root, blocks in findings.owned()}
    unnamed = _unnamed(findings)
    labels = {root: [root.label] for root in unnamed if root in sizes}
    for root in unnamed:
        if root not in sizes:
            owner = next(each for each in labels if not root.blocks.keys().isdisjoint(each.blocks))
            labels[owner].append(root.label)
    kept = [Kept(label=listed(labels[root]), bytes=sizes[root]) for root in labels]
    return sorted(kept, key=lambda each: -each["bytes"])


def _survivors(
    shell: Shell,
    frameworks: list[Framework],
    deleted: list[_Deleted],
    remaining: Findings,
    released: int,
) -> list[str]:
    """Who still holds what was deleted."""
    held = {key for root in remaining.roots for key in root.blocks}
    unheld = {key: size for each in deleted for key, size in each.sizes.items() if key not in held}
    missing = sum(unheld.values()) - released
    alive = [each.name for each in deleted if each.reference and each.reference() is not None]
    roots = remaining.roots
    if unheld and (alive or missing >= MIB):
        roots = roots + search(shell, frameworks, _module_variables(), hidden=False).roots
    notes = []
    for each in deleted:
        holders: dict[str, str] = {}
        for root in roots:
            if not each.sizes.keys().isdisjoint(root.blocks):
                holders.setdefault(root.name or root.label, root.label)
        if holders:
            notes.append(f"Memory of {each.name} is still held by {listed([*holders.values()])}.")
        elif each.name in alive:
            notes.append(f"{each.name} is still held, by a library or a thread.")
    if missing >= MIB and not notes:
        notes.append(f"{format_bytes(missing)} of that is still held, by a library or a thread.")
    return notes


def _module_variables() -> dict[str, object]:
    """The globals of the imported modules, newest first, since the user's own come late."""
    return {
        f"{module}.{name}": value
        for module, names in reversed(introspect.module_globals().items())
        if module != "__main__" and module.partition(".")[0] not in LIBRARIES
        for name, value in names.copy().items()
        if type(name) is str
    }
