"""Giving memory back, and saying what came of it."""

from __future__ import annotations

import contextlib
import difflib
import gc
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from . import cuda, history
from .frameworks import usage_on
from .frameworks.base import Framework
from .oom import out_of_memory
from .reports import Gpu, Kept, Look, Release, Usage
from .search import TRACEBACK, VARIABLE, Findings, search
from .sizes import MIB, format_bytes


class _Deleted(NamedTuple):
    name: str
    keys: frozenset[tuple[int, Hashable]]
    reference: weakref.ref[Any] | None


class _Meter:
    """The driver's and the frameworks' figures, before and after."""

    def __init__(self, frameworks: list[Framework], look: Look) -> None:
        self._frameworks = frameworks
        self._look = look
        self._gpus = look()
        self._usages = self._read()

    def _read(self) -> dict[tuple[int, Framework], Usage]:
        return {
            (device.ordinal, framework): usage
            for device in cuda.contexts()
            for framework, usage in usage_on(device, self._frameworks).items()
        }

    def release(self) -> Release:
        before, after = _own(self._gpus), _own(self._look())
        freed = None if before is None or after is None else max(0, before - after)
        given_up, reusable = 0, {}
        for key, now in self._read().items():
            earlier, framework = self._usages.get(key, now), key[1]
            unused = (earlier["allocated"] or 0) - (now["allocated"] or 0)
            if framework.keeps_pool:
                reusable[framework.title] = reusable.get(framework.title, 0) + unused
            else:
                given_up += unused + (earlier["cached"] or 0) - (now["cached"] or 0)
        if freed:
            message = f"Freed {format_bytes(freed)}. The kernel now holds {format_bytes(after)}."
        elif freed is None and given_up > 0:
            message = (
                f"The framework gave up {format_bytes(given_up)} by its own count. "
                "The driver gives no figure for this kernel."
            )
        else:
            holds = f" The kernel still holds {format_bytes(after)}." if after else ""
            message = f"Nothing came back to the GPU.{holds}"
        notes = [
            f"{title} never gives its pool back; only restarting the kernel does."
            + (f" {format_bytes(size)} became reusable inside the pool." if size > 0 else "")
            for title, size in reusable.items()
        ]
        return Release(
            message=message, freed=freed, notes=notes, kept=[], needs_restart=bool(reusable)
        )


def _own(gpus: list[Gpu]) -> int | None:
    figures = [gpu["own"] for gpu in gpus if gpu["own"] is not None]
    return sum(figures) if gpus and len(figures) == len(gpus) else None


def _empty_caches(frameworks: list[Framework]) -> None:
    for device in cuda.contexts():
        for framework in usage_on(device, frameworks):
            framework.release(device)


def trim(frameworks: list[Framework], look: Look) -> Release:
    """Release the frameworks' caches and nothing else."""
    meter = _Meter(frameworks, look)
    _empty_caches(frameworks)
    return meter.release()


def free(
    shell: Any, frameworks: list[Framework], look: Look, names: Sequence[str], *, everything: bool
) -> Release:
    # Each step that touches the user's objects is a function, so that no local here keeps one.
    _check_names(shell, names)
    meter = _Meter(frameworks, look)
    notes = _drop_oom_traceback(shell, frameworks)
    deleted = _delete(shell, frameworks, names) if names else []
    if deleted:
        notes.append(f"Deleted {', '.join(each.name for each in deleted)}.")
    if everything:
        notes += _drop_history(shell, frameworks)
    gc.collect()
    _empty_caches(frameworks)
    release = meter.release()
    remaining = _search(shell, frameworks, always=bool(deleted))
    notes += filter(None, (_survivor(each, remaining) for each in deleted))
    release["notes"] = notes + release["notes"] + remaining.notes()
    release["kept"] = [
        Kept(label=root.label, bytes=sum(block.bytes for block in blocks))
        for root, blocks in remaining.owned()
        if root.kind != VARIABLE
    ]
    return release


def pinned_by_traceback(shell: Any, frameworks: list[Framework]) -> int:
    """The bytes that only the stored traceback keeps alive, or 0 if they are not worth a word."""
    findings = search(shell, frameworks, seconds=0.5)
    owned = (blocks for root, blocks in findings.owned() if root.kind == TRACEBACK)
    pinned = sum(block.bytes for blocks in owned for block in blocks)
    return pinned if pinned >= MIB else 0


def _search(shell: Any, frameworks: list[Framework], *, always: bool = False) -> Findings:
    """Search the variables only if there is something to compare them with."""
    if not always:
        hidden = search(shell, frameworks, variables=False)
        if not hidden.roots:
            return hidden
    return search(shell, frameworks)


def _check_names(shell: Any, names: Sequence[str]) -> None:
    known = history.variables(shell) if names else {}
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, list(known)[-1000:], n=1)
            hint = f" (did you mean {close[0]}?)" if close else ""
            raise ValueError(f"there is no variable {name!r}{hint}; nothing was changed")


def _drop_oom_traceback(shell: Any, frameworks: list[Framework]) -> list[str]:
    failures = [each for each in history.failures(shell) if out_of_memory(each.error, frameworks)]
    for failure in failures:
        history.forget_failure(shell, failure)
    return ["Dropped the out-of-memory traceback, so %debug for it is gone."] if failures else []


def _delete(shell: Any, frameworks: list[Framework], names: Sequence[str]) -> list[_Deleted]:
    roots = search(shell, frameworks).roots
    deleted = []
    for name in dict.fromkeys(names):
        value = shell.user_ns.pop(name)
        keys = frozenset(key for root in roots if root.name == name for key in root.blocks)
        reference = None
        if keys:
            history.forget_output(shell, value)
            with contextlib.suppress(TypeError):
                reference = weakref.ref(value)
        deleted.append(_Deleted(name, keys, reference))
    return deleted


def _drop_history(shell: Any, frameworks: list[Framework]) -> list[str]:
    """Drop the tracebacks and outputs that hold GPU memory which no variable holds."""
    roots = _search(shell, frameworks).roots
    named = {key for root in roots if root.kind == VARIABLE for key in root.blocks}
    dropped = [root for root in roots if not named.issuperset(root.blocks)]
    for root in dropped:
        if root.kind == TRACEBACK:
            history.forget_failure(shell, root.value)
        else:
            history.forget_output(shell, root.value)
    if not dropped:
        return []
    debug = " %debug for it is gone." if any(root.kind == TRACEBACK for root in dropped) else ""
    return [f"Dropped {', '.join(root.label for root in dropped)}.{debug}"]


def _survivor(deleted: _Deleted, remaining: Findings) -> str | None:
    holders: dict[str, str] = {}
    for root in remaining.roots:
        if not deleted.keys.isdisjoint(root.blocks):
            holders.setdefault(root.name or root.label, root.label)
    if holders:
        return f"The memory of {deleted.name} is still held by {', '.join(holders.values())}."
    if deleted.reference and deleted.reference() is not None:
        return f"{deleted.name} is still held outside the namespace, by a library or a thread."
    return None
