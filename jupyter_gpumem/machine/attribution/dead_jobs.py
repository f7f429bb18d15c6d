"""Tying the memory of a dead job to the forks that keep it.

The driver goes on listing a dead owner, with its size, for as long as a fork has the CUDA
descriptors that it inherited. So each such pid has a family of forks somewhere. Many live jobs
are orphaned forks with CUDA open too, so a family is tied only if no other can be the one.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from ..readings import Process, ProcessTable


class Family(NamedTuple):
    """The orphaned forks that share one opening of CUDA, without their descendants."""

    forks: tuple[Process, ...]
    # It is one fork, and its siblings have other descriptors: it may have opened its own.
    opened_apart: bool


class DeadJob(NamedTuple):
    """Several owners are one job where it is known which forks keep them, but not who has which."""

    owners: tuple[int, ...]
    forks: tuple[Process, ...]


def candidates(
    table: ProcessTable, dead: Mapping[int, Collection[str]], listed: Collection[int]
) -> dict[int, set[Family]]:
    """The families that could keep each dead owner's memory. `dead` has the nodes they need."""
    families = _families(table, listed) if dead else []
    found = {}
    for owner, nodes in dead.items():
        able = {
            family
            for family in families
            if all(fork.nodes is None or fork.nodes.issuperset(nodes) for fork in family.forks)
            and _may_descend_from(owner, family, table)
        }
        # A group leader's forks are in its group. Forks that share descriptors inherited them.
        able = {family for family in able if family.forks[0].group == owner} or able
        if any(len(family.forks) > 1 for family in able):
            able = {family for family in able if not family.opened_apart}
        found[owner] = able
    return found


def dead_jobs(table: ProcessTable, able: Mapping[int, set[Family]]) -> list[DeadJob]:
    """If N owners have only N families between them, each of those families keeps one."""
    remaining, jobs = dict(able), []
    while tight := _smallest_tight_set(remaining):
        owners, families = tight
        remaining = {pid: each - families for pid, each in remaining.items() if pid not in owners}
        forks = tuple(fork for family in families for fork in family.forks)
        # Under hidepid another user's forks cannot be seen, so elimination proves nothing.
        direct = all(pid in table.former_owners or pid == forks[0].group for pid in owners)
        if (direct or not table.hides_other_users) and not any(
            _stays(each, table) for each in forks
        ):
            jobs.append(DeadJob(owners, forks))
    return jobs


def _smallest_tight_set(
    able: Mapping[int, set[Family]],
) -> tuple[tuple[int, ...], set[Family]] | None:
    for families in sorted(able.values(), key=len):
        owners = tuple(sorted(pid for pid, each in able.items() if each and each <= families))
        if families and len(owners) == len(families):
            return owners, families
    return None


def _stays(fork: Process, table: ProcessTable) -> bool:
    """Whether a fork may be wanted, even though it keeps a dead owner's memory."""
    left_its_group = fork.group == fork.pid
    return left_its_group or not fork.has_cuda or _has_its_parent(fork, table)


def _has_its_parent(fork: Process, table: ProcessTable) -> bool:
    parent = table.processes.get(fork.ppid)
    return parent is not None and parent.lineage == fork.lineage


def _families(table: ProcessTable, listed: Collection[int]) -> list[Family]:
    sharing: dict[Hashable, list[Process]] = collections.defaultdict(list)
    for process in table.processes.values():
        if process.has_cuda or (process.forked and process.nodes != frozenset()):
            sharing[process.lineage, process.cuda_opening].append(process)
    orphans = []
    for members in sharing.values():
        pids = {member.pid for member in members}
        tops = sorted((each for each in members if each.ppid not in pids), key=lambda p: p.start)
        # A member that is listed, or has exec'd, is the live process that opened CUDA.
        opener_lives = any(each.pid in listed or not each.forked for each in members)
        # Pid 1 may be a fork's parent, or may have adopted it from another of its forks.
        kept = any(top.ppid != 1 and _has_its_parent(top, table) for top in tops)
        if tops and not (opener_lives or kept):
            orphans.append(tuple(tops))
    openings = collections.Counter(tops[0].lineage for tops in orphans)
    return [Family(tops, len(tops) == 1 and openings[tops[0].lineage] > 1) for tops in orphans]


def _may_descend_from(owner: int, family: Family, table: ProcessTable) -> bool:
    """Pids are given out in order: the group's leader, then the owner, and then its forks."""
    first = family.forks[0]
    if owner in table.former_owners:
        return table.former_owners[owner] == first.lineage
    if first.group == first.pid:  # its earlier group is not known
        return owner < first.pid
    if first.group < first.pid:
        return first.group <= owner < first.pid
    return owner >= first.group or owner < first.pid  # the numbers have wrapped around
