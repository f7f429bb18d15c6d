"""Letting go of memory without losing work.

Each step that touches the user's objects is a function of its own, so that no local variable
keeps one alive through the collection.
"""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence

from ...core.remedies import listed
from ...core.shell import Shell
from ...core.sizes import MIB, format_bytes
from ...frameworks.base import Framework
from ...memory import removal, retained
from ...memory.errors import out_of_memory
from ...memory.keepsakes import Keepsakes
from ...memory.meter import Kept, Meter, ReleaseData
from ...memory.offers import Offers
from ...memory.search import Search, search_session, searching
from ...memory.walk import Key, Root
from ...runtime.context import Context
from ..park.parked import ParkedStorages
from ..why.parts import Collected, search_everything, skipped_notes

Sizes = Mapping[Key, int]


def trim(context: Context) -> ReleaseData:
    return Meter(context.frameworks, context.read_gpus).release()


def free(
    context: Context,
    names: Sequence[str] = (),
    all: bool = False,
    targets: Sequence[str] = (),
    keep: bool = False,
    unseen: bool = False,
) -> ReleaseData:
    """`targets` come from a button, and stand for the objects that it was made for.

    If the result goes `unseen`, the session is not searched for what is left.
    """
    if names and context.waited_for_a_cell:
        raise ValueError("a cell has run since you confirmed, so nothing was changed")
    notes: list[str] = []  # each step adds its note before it drops anything
    if keep and (rescued := context.shared.get(Keepsakes).rescue(context.shell)):
        notes.append(f"Kept what only the traceback held, as {listed(rescued)}.")
    try:
        return _free(context, names, list(targets), notes, everything=all, unseen=unseen)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(" ".join(notes) or "Nothing was deleted.") from None


def _free(
    context: Context,
    names: Sequence[str],
    targets: list[str],
    notes: list[str],
    *,
    everything: bool,
    unseen: bool,
) -> ReleaseData:
    shell, frameworks, parked = (
        context.shell,
        context.frameworks,
        context.shared.get(ParkedStorages),
    )
    try:
        removals = removal.plan(context, names, targets)
    except ValueError as error:
        raise ValueError(f"{error}; nothing was changed") from None
    # Whoever confirmed `all` had not seen what the cell that ran in between has left.
    spared = retained.left_by_last_cell(shell) if context.waited_for_a_cell else set()
    meter, was_parked = Meter(frameworks, context.read_gpus), parked.bytes
    was_pinned = parked.pinned_bytes
    drop_oom_traceback(shell, frameworks, notes)
    removed = _remove(shell, removals, notes)
    if everything:
        _drop_history(context, spared, targets, notes)
    gc.collect()
    parked.sweep()
    release, from_ram = meter.release(), was_parked - parked.bytes
    if from_ram:
        rest = (
            f"{format_bytes(parked.bytes)} is still parked" if parked else "Nothing is parked now"
        )
        message = f"Freed {format_bytes(was_pinned - parked.pinned_bytes)} of RAM. {rest}."
        release["message"] = f"{release['message']} {message}" if release["freed"] else message
    released = meter.no_longer_in_use() + from_ram
    after, release["kept"] = ([], []) if unseen else _afterwards(context, removed, released)
    release["notes"] = notes + after + release["notes"]
    return release


def drop_oom_traceback(shell: Shell, frameworks: list[Framework], notes: list[str]) -> None:
    failures = [each for each in retained.failures(shell) if out_of_memory(each.error, frameworks)]
    if failures:
        notes.append("Dropped the out-of-memory traceback, so %debug for it is gone.")
    for failure in failures:
        retained.forget_failure(shell, failure)


def _remove(shell: Shell, removals: list[removal.Removal], notes: list[str]) -> dict[str, Sizes]:
    """Apply the removals and use them up. Return the memory that each path had."""
    sizes = {each.path: each.sizes for each in removals}
    if deleted := [each.path for each in removals if not each.note]:
        notes.append(f"Deleted {', '.join(deleted)}.")
    notes += (each.note for each in removals if each.note)
    while removals:
        each = removals.pop(0)
        each.apply()
        if sizes[each.path] and not each.note:
            retained.forget_outputs(shell, [each.value])
    return sizes


def _unnamed(search: Search) -> list[Root]:
    """The tracebacks and outputs that hold GPU memory which no variable holds."""
    search_session(search, variables=False)
    if not any(root.blocks for root in search.roots):
        return []
    search.roots.clear()
    search_session(search)
    return _alone(search)


def _alone(search: Search) -> list[Root]:
    named = {
        key for root in search.roots if root.kind in ("variable", "library") for key in root.blocks
    }
    kept = (root for root in search.roots if root.kind in ("output", "traceback"))
    return [
        root for root in kept if not named.issuperset(root.blocks) and root.tag != "earlier errors"
    ]


def _drop_history(context: Context, spared: set[int], targets: list[str], notes: list[str]) -> None:
    shell, offers = context.shell, context.shared.get(Offers)
    with searching(shell, context.frameworks) as search:
        dropped = [
            root
            for root in _unnamed(search)
            if id(root.value.error if root.kind == "traceback" else root.value) not in spared
            and (not targets or offers.covers(search, targets, root))
        ]
    failures = [root.value for root in dropped if root.kind == "traceback"]
    if dropped:
        debug = " %debug for the traceback is gone." if failures else ""
        notes.append(f"Dropped {listed([root.label for root in dropped])}.{debug}")
    retained.forget_outputs(shell, [root.value for root in dropped if root.kind == "output"])
    for failure in failures:
        retained.forget_failure(shell, failure)


def _afterwards(
    context: Context, removed: dict[str, Sizes], released: int
) -> tuple[list[str], list[Kept]]:
    """Who still holds what was removed, and what only `all` would drop."""
    expected = sum({key: size for each in removed.values() for key, size in each.items()}.values())
    with searching(context.shell, context.frameworks) as search:
        if expected - released < MIB and released >= MIB:
            return [], _kept(context, search, _unnamed(search))
        search_everything(search, context.frameworks, 0.5)
        loose = (root for root in search.roots if root.kind == "unreachable")
        context.shared.get(Collected).survivors = {key for root in loose for key in root.blocks}
        notes = []
        for path, sizes in removed.items():
            holders = [root for root in search.roots if not sizes.keys().isdisjoint(root.blocks)]
            labels = [root.label for root in holders if root.kind != "unreachable"]
            if labels:
                notes.append(
                    f"Memory of {path} is still held by {listed([*dict.fromkeys(labels)])}."
                )
        if expected - released >= MIB and not notes:
            notes.append(f"{format_bytes(expected - released)} of that is still held by a library.")
        return notes + skipped_notes(search), _kept(context, search, _alone(search))


def _kept(context: Context, search: Search, roots: list[Root]) -> list[Kept]:
    """What only shares another's memory is listed with it. Outputs come before tracebacks."""
    owners: dict[Key, Root] = {}
    groups: dict[Root, list[Root]] = {}
    sizes: dict[Root, int] = {}
    for root in sorted(roots, key=lambda each: each.kind):
        fresh = {key: block.bytes for key, block in root.blocks.items() if key not in owners}
        owners.update(dict.fromkeys(fresh, root))
        owner = root if fresh else owners[next(iter(root.blocks))]
        groups.setdefault(owner, []).append(root)
        sizes.setdefault(owner, sum(fresh.values()))
    offers = context.shared.get(Offers)
    kept = [
        Kept(
            label=listed([each.label for each in group]),
            bytes=sizes[owner],
            targets=[offers.make(search.walker, each) for each in group],
        )
        for owner, group in groups.items()
    ]
    return sorted(kept, key=lambda each: -each["bytes"])
