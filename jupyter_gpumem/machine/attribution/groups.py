"""Sorting processes into kernels and jobs, each with its descendants."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..readings import Process, ProcessTable, Viewer
from . import strays
from .driver_pids import DriverPids

_DISPLAY_SERVERS = re.compile(
    r"X|Xorg(\.bin)?|Xwayland|Xvnc|gnome-shell|gnome-remote-de.*|kwin.*|plasmashell|mutter|sway"
    r"|weston|Hyprland|cinnamon|dwm\.exe"
)
_JUPYTER_SERVERS = re.compile(
    r"(.* )?(jupyter-(lab|labhub|notebook|server)|jupyterhub(-singleuser)?"
    r"|-m (jupyterlab|notebook|jupyter_server))"
)


@dataclass(eq=False)
class Group:
    root: Process
    is_kernel: bool = False
    members: list[Process] = field(default_factory=list)
    stray: str | None = None
    suspected_gpus: tuple[str, ...] = ()  # whose unattributed memory it may hold
    process_groups: set[int] = field(default_factory=set)  # of a kernel or stray itself

    def is_detached(self, process: Process, table: ProcessTable) -> bool:
        """Whether a process that was started from here is meant to outlive it."""
        own = self.process_groups
        outside = itertools.takewhile(
            lambda each: each.group not in own, table.ancestry(process.pid)
        )
        return bool(own) and any(not each.terminal for each in outside)


@dataclass(frozen=True, eq=False)
class Grouping:
    table: ProcessTable
    viewer: Viewer
    groups: list[Group]
    holders: frozenset[int]  # the pids that can be shown to hold a GPU
    protected: dict[int, str]  # pids that are never signalled, with the reason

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
        group = _adopter(process, [each for each in kernel_groups if not each.stray])
        if group is None and process.forked and process.pid not in listed.users:
            group = jobs.get(process.lineage)  # a worker whose parent has exited
        if group is None:
            group = jobs[process.lineage] = Group(process)
            if process.pid not in listed.users:
                group.suspected_gpus = strays.gpus_with_unexplained_memory(process, listed)
        heads[process.pid] = group

    for process in oldest_first:
        if group := head_of(process):
            group.members.append(process)
    groups = [group for group in dict.fromkeys(heads.values()) if group.members]
    protected = _protected(table, listed, viewer, kernel_groups)
    return Grouping(table, viewer, groups, holders, protected)


def _kernels_and_strays(
    table: ProcessTable, listed: DriverPids, known: frozenset[int], viewer: Viewer
) -> tuple[dict[int, Group], list[Group]]:
    """Their groups by the pid of each topmost process, and those that are kernels."""
    heads: dict[int, Group] = {}
    for root, kernel in _kernels(table, known, viewer):
        group = heads.setdefault(root.pid, Group(root, is_kernel=True))
        group.process_groups |= {root.group, kernel.group}
        if root.pid not in known:
            group.stray = strays.kernel_evidence(root, table)
    kernels = list(heads.values())
    for tops, gpus in strays.abandoned_workers(table, listed):
        oldest = min(tops, key=lambda top: (top.start, top.pid))
        group = Group(oldest, stray=strays.worker_evidence(len(tops)), suspected_gpus=gpus)
        group.process_groups = {top.group for top in tops}
        heads.update({top.pid: group for top in tops if top.pid not in heads})
    return heads, kernels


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
    return listed.users | {
        process.pid
        for process in table.processes.values()
        if process.has_cuda
        # Under WSL, our own use of NVML opens the same node as CUDA does.
        and (process.pid != viewer.pid or viewer.is_kernel)
        and (
            not listed.trusted
            or (process.forked and process.lineage in owners)
            or (process.forked and strays.gpus_with_unexplained_memory(process, listed))
        )
    }


def _stands_alone(process: Process, listed: DriverPids) -> bool:
    """A desktop uses the GPU too, but what was started from it is not its job."""
    return process.pid in listed.graphics_only or bool(_DISPLAY_SERVERS.fullmatch(process.program))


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


def _protected(
    table: ProcessTable, listed: DriverPids, viewer: Viewer, kernels: list[Group]
) -> dict[int, str]:
    reasons = {1: "is the first process; ending it would end the container or the machine"}
    servers = {
        each.pid for each in table.processes.values() if _JUPYTER_SERVERS.fullmatch(each.name)
    }
    servers.update(
        launcher.pid for each in kernels if (launcher := strays.live_launcher(each.root, table))
    )
    for pid in servers:
        for ancestor in table.ancestry(pid):
            reasons[ancestor.pid] = "is a Jupyter server or editor, or started one"
    caller = "calling kernel" if viewer.is_kernel else "server" if viewer.is_server else "command"
    for ancestor in table.ancestry(viewer.pid):
        reasons.setdefault(ancestor.pid, f"started the {caller}")
    reasons[viewer.pid] = f"is the {caller} itself"
    for process in table.processes.values():
        if _DISPLAY_SERVERS.fullmatch(process.program):
            reasons[process.pid] = "is a display server; ending it would end a desktop session"
        elif process.program.startswith("nvidia-cuda-mps"):
            reasons[process.pid] = "is the MPS server, which other jobs depend on"
        elif process.pid in listed.mps:
            reasons[process.pid] = (
                f"{'is' if listed.trusted else 'may be'} an MPS client, and a signal could "
                "corrupt the others; use terminate_client in nvidia-cuda-mps-control"
            )
    return reasons
