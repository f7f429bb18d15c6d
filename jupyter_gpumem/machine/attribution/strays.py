"""The evidence that a process has been left behind. Being idle, or init's child, is none."""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable
from typing import NamedTuple

from ..readings import Process, ProcessTable
from .driver_pids import DriverPids, Verdict


class Workers(NamedTuple):
    tops: list[Process]  # each with its descendants
    gpus: tuple[str, ...]  # those whose unattributed memory they may hold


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


def gpus_with_unexplained_memory(process: Process, listed: DriverPids) -> tuple[str, ...]:
    return tuple(uuid for uuid, node in listed.unexplained if node in (process.nodes or ()))


def abandoned_workers(table: ProcessTable, listed: DriverPids) -> list[Workers]:
    """Forks that keep the GPU memory of a job that has died, grouped by job."""
    if not (listed.fully_listed and listed.unexplained):
        return []
    families: dict[Hashable, list[Process]] = collections.defaultdict(list)
    for process in table.processes.values():
        if process.has_cuda:
            families[process.lineage].append(process)
    found = []
    for family in families.values():
        if not all(each.forked and _owns_nothing(each, listed) for each in family):
            continue  # the job itself is alive, or may be
        pids = {process.pid for process in family}
        tops = [
            process
            for process in family
            if process.ppid not in pids and gpus_with_unexplained_memory(process, listed)
        ]
        if not tops or any(_has_a_keeper(top, table, listed) for top in tops):
            continue
        if _is_no_daemon(tops, table, listed):
            found.append(Workers(tops, gpus_with_unexplained_memory(tops[0], listed)))
    return found


def _owns_nothing(process: Process, listed: DriverPids) -> bool:
    gpus = {node for node in process.nodes or () if re.fullmatch("nvidia[0-9]+", node)}
    return process.pid not in listed.users and gpus <= listed.fully_listed


def _is_no_daemon(tops: list[Process], table: ProcessTable, listed: DriverPids) -> bool:
    """A job that has daemonised itself is a forked orphan too.

    It is unlisted if the driver lists nobody here, or if it has no context yet. But it is alone,
    and has left its session for one whose leader is gone.
    """
    if len(tops) > 1:
        return listed.verdict is Verdict.CONFIRMED or not table.in_container
    orphan = tops[0]
    seen_dying = orphan.lineage in table.former_owners.values()
    return listed.verdict is Verdict.CONFIRMED and (seen_dying or orphan.session in table.processes)


def _has_a_keeper(worker: Process, table: ProcessTable, listed: DriverPids) -> bool:
    """Whether a fork still has the process it came from, or has left it on purpose."""
    parent = table.processes.get(worker.ppid)
    return (
        worker.session == worker.pid
        or (parent is not None and parent.lineage == worker.lineage)
        or any(ancestor.pid in listed.users for ancestor in table.ancestry(worker.pid))
    )


def worker_evidence(count: int) -> str:
    workers = "This worker was" if count == 1 else f"These {count} workers were"
    return (
        f"{workers} forked by a job that has died, with its GPU still open. The driver lists the "
        f"job's memory under nobody: it is in the unattributed part of that GPU."
    )
