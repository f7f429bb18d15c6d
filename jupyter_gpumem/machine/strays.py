"""The evidence that a process has been left behind. Being idle, or init's child, is none."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NamedTuple

from .listing import Listing
from .readings import Process, ProcessTable


class Workers(NamedTuple):
    tops: list[Process]  # each with its descendants
    gpus: tuple[int, ...]  # the indices of those whose unattributed memory they may hold


def live_launcher(kernel: Process, table: ProcessTable) -> Process | None:
    """The server or editor that started a kernel. A younger process has only reused its pid."""
    launcher = table.processes.get(kernel.launcher or 0)
    return launcher if launcher and launcher.start <= kernel.start else None


def kernel_evidence(kernel: Process, table: ProcessTable) -> str | None:
    if kernel.launcher is None or live_launcher(kernel, table):
        return None
    # Under a parent from outside our namespace, or one that passed the variable on, the number
    # may be another machine's or another namespace's.
    parent = table.processes.get(kernel.ppid)
    if parent is None or parent.launcher == kernel.launcher:
        return None
    return f"The server or editor that started this kernel (pid {kernel.launcher}) is gone."


def gpus_with_unexplained_memory(process: Process, listing: Listing) -> tuple[int, ...]:
    nodes = process.nodes or ()
    return tuple(index for index, minor in listing.unexplained if f"nvidia{minor}" in nodes)


def abandoned_workers(table: ProcessTable, listing: Listing) -> list[Workers]:
    """Forks that keep the GPU memory of a job that has died, grouped by job."""
    if not (listing.trusted and listing.sized and listing.unexplained):
        return []
    families: dict[Hashable, list[Process]] = collections.defaultdict(list)
    for process in table.processes.values():
        if process.has_cuda:
            families[process.lineage].append(process)
    found = []
    for family in families.values():
        pids = {process.pid for process in family}
        tops = [process for process in family if process.ppid not in pids]
        gpus = gpus_with_unexplained_memory(tops[0], listing) if tops else ()
        if not gpus or any(not each.forked or each.pid in listing.users for each in family):
            continue  # the job itself is alive
        if any(_has_a_keeper(top, table, listing) for top in tops):
            continue
        # With no proof that the driver lists living jobs here, one orphan looks just like a job
        # that has daemonised itself. Several, outside a container, do not.
        if listing.confirmed or (len(tops) > 1 and not table.in_container):
            found.append(Workers(tops, gpus))
    return found


def _has_a_keeper(worker: Process, table: ProcessTable, listing: Listing) -> bool:
    """Whether a fork still has the process it came from, or has left it on purpose."""
    parent = table.processes.get(worker.ppid)
    return (
        worker.session == worker.pid
        or (parent is not None and parent.lineage == worker.lineage)
        or any(ancestor.pid in listing.users for ancestor in table.ancestry(worker.pid))
    )


def worker_evidence(count: int, gpus: tuple[int, ...]) -> str:
    workers = "This worker was" if count == 1 else f"These {count} workers were"
    return (
        f"{workers} forked by a job that has died, with its GPU still open. The driver lists the "
        f"job's memory under nobody: it is the unattributed part of GPU {', '.join(map(str, gpus))}."
    )
