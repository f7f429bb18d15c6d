"""Sorting processes into kernels and jobs, each with its descendants."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..readings import Process, ProcessTable, Viewer
from . import launchers
from .dead_jobs import DeadJob
from .driver_pids import DriverPids

DISPLAY_SERVERS = re.compile(
    r"X|Xorg(\.bin)?|Xwayland|Xvnc|gnome-shell|gnome-remote-de.*|kwin.*|plasmashell|mutter|sway"
    r"|weston|Hyprland|cinnamon|dwm\.exe"
)


@dataclass(eq=False)
class Group:
    root: Process
    is_kernel: bool = False
    members: list[Process] = field(default_factory=list)
    stray: str | None = None
    suspected_gpus: tuple[str, ...] = ()  # whose unattributed memory it may hold
    dead_owners: tuple[int, ...] = ()  # under whose pids the driver lists its memory
    process_groups: set[int] = field(default_factory=set)  # of a kernel or stray itself

    def is_detached(self, process: Process, table: ProcessTable) -> bool:
        """Whether a process that was started from here is meant to outlive it."""
        own, line = self.process_groups, list(table.ancestry(process.pid))
        outside = itertools.takewhile(lambda each: each.group not in own, line)
        # A server ends its kernel's whole process group, but nobody has asked that of a stray's.
        below = itertools.takewhile(lambda each: each is not self.root, line)
        under_nohup = (
            self.stray
            and self.is_kernel
            and any(each.ignores_hangup and not (each.forked or each.connection) for each in below)
        )
        return bool(under_nohup or (own and any(not each.terminal for each in outside)))


@dataclass(frozen=True, eq=False)
class Grouping:
    table: ProcessTable
    viewer: Viewer
    groups: list[Group]
    holders: frozenset[int]  # the pids that can be shown to hold a GPU
    listed: DriverPids

    @property
    def me(self) -> Process:
        return self.table.processes.get(self.viewer.pid) or Process(self.viewer.pid)

    def is_foreign(self, process: Process) -> bool:
        """Whether a process is another user's. JupyterHub's users may share an account."""
        me = self.me
        return process.uid != me.uid or bool(me.hub_user and process.hub_user != me.hub_user)


def group_processes(
    table: ProcessTable, listed: DriverPids, kernels: frozenset[int], viewer: Viewer
) -> Grouping:
    """Give each process to the nearest kernel or job above it, and to one only."""
    heads, kernel_groups = _kernels_and_strays(table, listed, kernels, viewer)
    holders = _holders(table, listed, viewer)
    alone = {pid for pid in holders if _stands_alone(table.processes[pid], listed)}

    def head_of(process: Process) -> Group | None:
        for each in table.ancestry(process.pid):
            if each.pid in heads and (each is process or each.pid not in alone):
                group = heads[each.pid]
                # A stray is stopped in bulk, so it has nothing that was detached from it.
                return None if group.stray and group.is_detached(process, table) else group
        return None

    jobs: dict[object, Group] = {}
    oldest_first = sorted(table.processes.values(), key=lambda each: (each.start, each.pid))
    for process in oldest_first:
        if process.pid not in holders or head_of(process):
            continue
        family = process.lineage, process.cuda_opening
        group = _adopter(process, [each for each in kernel_groups if not each.stray])
        if group is None and process.forked and process.pid not in listed.users:
            group = jobs.get(family)  # a worker whose parent has exited
        if group is None:
            group = jobs[family] = Group(process)
            if process.pid not in listed.users:
                group.suspected_gpus = listed.suspected_gpus(process)
        heads[process.pid] = group

    for process in oldest_first:
        if group := head_of(process):
            group.members.append(process)
    groups = [group for group in dict.fromkeys(heads.values()) if group.members]
    return Grouping(table, viewer, groups, holders, listed)


def _kernels_and_strays(
    table: ProcessTable, listed: DriverPids, known: frozenset[int], viewer: Viewer
) -> tuple[dict[int, Group], list[Group]]:
    """Their groups by the pid of each topmost process, and those that are kernels."""
    heads: dict[int, Group] = {}
    for root, kernel in _kernels(table, known, viewer):
        group = heads.setdefault(root.pid, Group(root, is_kernel=True))
        group.process_groups |= {root.group, kernel.group}
        if root.pid not in known:
            group.stray = launchers.abandonment(root, table)
    kernels = list(heads.values())
    for job in listed.dead_jobs:
        oldest = min(job.forks, key=lambda fork: (fork.start, fork.pid))
        group = Group(oldest, stray=_worker_evidence(job), dead_owners=job.owners)
        group.process_groups = {fork.group for fork in job.forks}
        heads.update({fork.pid: group for fork in job.forks if fork.pid not in heads})
    return heads, kernels


def _worker_evidence(job: DeadJob) -> str:
    count, pids = len(job.forks), ", ".join(map(str, job.owners))
    workers = "This worker was" if count == 1 else f"These {count} workers were"
    return (
        f"{workers} forked by a job that has died, with its GPU still open. "
        f"The driver lists the memory under the dead pid{'s' * (len(job.owners) > 1)} {pids}."
    )


def _kernels(
    table: ProcessTable, known: frozenset[int], viewer: Viewer
) -> Iterator[tuple[Process, Process]]:
    """Each process of a kernel, after its topmost: the wrapper, if it has one."""
    for process in table.processes.values():
        top = process if process.pid in known else None
        # A fork has its kernel's command line, and is no kernel.
        if top is None and process.connection and not process.forked:
            for ancestor in table.ancestry(process.pid):
                if ancestor.pid in known and ancestor.connection in (None, process.connection):
                    top = ancestor
                    break
                if ancestor.connection == process.connection:
                    top = ancestor
        if top is None and viewer.is_kernel and process.pid == viewer.pid:
            top = None if process.connection or process.ppid in known else process
        if top:
            yield top, process


def _holders(table: ProcessTable, listed: DriverPids, viewer: Viewer) -> frozenset[int]:
    """The listed pids, and those with CUDA open where the list cannot clear them."""
    owners = {table.processes[pid].lineage for pid in listed.users}
    owners.update(fork.lineage for job in listed.dead_jobs for fork in job.forks)
    return listed.users | {
        process.pid
        for process in table.processes.values()
        if process.has_cuda
        # Under WSL, our own use of NVML opens the same node as CUDA does.
        and (process.pid != viewer.pid or viewer.is_kernel)
        and (
            not listed.trusted
            or (process.forked and process.lineage in owners)
            or (process.forked and listed.suspected_gpus(process))
        )
    }


def _stands_alone(process: Process, listed: DriverPids) -> bool:
    """A desktop uses the GPU too, but what was started from it is not its job."""
    return process.pid in listed.desktop or bool(DISPLAY_SERVERS.fullmatch(process.program))


def _adopter(process: Process, kernels: list[Group]) -> Group | None:
    """The kernel that started a process which is no longer below it."""
    elders = [each for each in kernels if each.root.start <= process.start]
    by_group = [each for each in elders if each.root.pid == process.group]
    by_environment = [
        each
        for each in elders
        if process.origin
        and (each.root.launcher, each.root.origin) == (process.launcher, process.origin)
    ]
    candidates = by_group or by_environment
    return candidates[0] if len(candidates) == 1 else None
