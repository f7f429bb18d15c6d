"""Stopping holders by signal: choosing what will end, ending it, and measuring the result."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from ...core.messages import Answer
from ...core.sizes import format_bytes
from ...core.text import pid_list
from ...machine.attribution.groups import Group, Grouping
from ...machine.attribution.refusals import protected, refusal
from ...machine.processes import signals
from ...machine.readings import Process
from ...monitor.monitor import Monitor
from ...monitor.snapshot import Holder
from ...monitor.survey import Survey

_WATCH_SECONDS = 0.5  # long enough to tell whether a process is working
_SETTLE_SECONDS = 2.0  # the driver releases a dead process's memory a little later
_CHANGED = "its processes have changed since you confirmed"


class RefusedError(Exception):
    """The message says why nothing was done."""


class Target(NamedTuple):
    holder: Holder
    members: list[Process]
    whole: bool  # the holder, less what is detached from it; otherwise a job that a kernel started


def _group(survey: Survey, pid: int) -> tuple[Grouping, Group, Holder]:
    grouping = survey.grouping
    if grouping is None or survey.stale:
        raise RefusedError("the driver is not answering, so nothing can be shown to hold a GPU")
    for holder in survey.holders:
        if pid in holder.pids:
            return grouping, survey.groups[holder.id], holder
    reason = protected(grouping).get(pid, "cannot be shown to hold GPU memory")
    raise RefusedError(f"pid {pid} {reason}")


def target_of(survey: Survey, pid: int, *, whole: bool = False, force: bool = False) -> Target:
    """What ends with a pid: its holder or, below a kernel, only the job that it belongs to."""
    grouping, group, holder = _group(survey, pid)
    process = grouping.table.processes[pid]
    is_the_kernel = pid == group.root.pid or (
        not process.forked and (process.connection or pid == grouping.viewer.pid)
    )
    whole = bool(whole or is_the_kernel or group.stray or not group.is_kernel)
    if whole:
        members = [each for each in group.members if each.pid not in holder.detached_pids]
    else:
        members = _job_of(process, group, grouping)
    if reason := refusal(grouping, group, members, force=force):
        raise RefusedError(reason)
    return Target(holder, members, whole)


def _job_of(process: Process, kernel: Group, grouping: Grouping) -> list[Process]:
    """A kernel's child with its descendants, and with the job that forked it, if one did."""
    for above in grouping.table.ancestry(process.ppid):
        forked_by_a_job = process.forked and above.lineage == process.lineage
        if not forked_by_a_job or above.connection or above not in kernel.members:
            break
        if above.pid in (kernel.root.pid, grouping.viewer.pid):
            break
        process = above
    return [each for each in kernel.members if process in grouping.table.ancestry(each.pid)]


def check_confirmed(survey: Survey, holder_id: str, pids: Sequence[int]) -> Holder:
    """The user confirms a holder, whose id has its start time, with any workers that it starts."""
    holder, grouping = survey.find(holder_id), survey.grouping
    if holder is None:
        raise RefusedError(_CHANGED)
    if holder.pids and grouping:
        root = survey.groups[holder.id].root
        # The forks that a dead job has left have no common parent, so each must have been shown.
        for pid in holder.pids if root.forked else [root.pid]:
            if not any(each.pid in pids for each in grouping.table.ancestry(pid)):
                raise RefusedError(_CHANGED)
    return holder


def stop_confirmed(monitor: Monitor, holder_id: str, pids: Sequence[int], *, bulk: bool) -> Answer:
    """Stop a holder for a panel, which has shown these pids."""
    survey = watch(monitor) if bulk else monitor.snapshot(thorough=True)
    holder = check_confirmed(survey, holder_id, pids)
    if not holder.pids or (bulk and not set(holder.pids) <= set(pids)):
        raise RefusedError(_CHANGED)
    if bulk and (reason := bulk_refusal(holder, survey)):
        raise RefusedError(f"{holder.name} was left alone: {reason}")
    return stop(monitor, survey, [target_of(survey, holder.pids[0], whole=True)])


def watch(monitor: Monitor) -> Survey:
    """A snapshot that tells which processes are using the CPU."""
    monitor.snapshot(thorough=True)
    time.sleep(_WATCH_SECONDS)
    return monitor.snapshot(thorough=True)


def bulk_refusal(holder: Holder, survey: Survey) -> str | None:
    """Why a holder is not stopped together with the strays. The survey must come from `watch`."""
    if not holder.stray:
        return "it is not a stray, as far as can be proven"
    members = survey.groups[holder.id].members
    if holder.state == "busy" or any(each.working is not False for each in members):
        return "it is still working"
    if holder.kind == "kernel" and survey.status_of(holder) is None:
        return "it has no agent to say that no cell is running"
    return None


def stop(monitor: Monitor, before: Survey, targets: Sequence[Target]) -> Answer:
    """End what has just been checked against `before`."""
    processes = list({each.pid: each for target in targets for each in target.members}.values())
    pids = {process.pid for process in processes}
    ending = signals.end(processes)
    if late := _forked_meanwhile(monitor, before, processes):
        pids |= {process.pid for process in late}
        ending = signals.Ending(*(a + b for a, b in zip(ending, signals.end(late), strict=True)))
    after, freed = settle(monitor, before, pids)
    sentences = []
    if ended := sorted(pids - {*ending.survivors, *ending.gone}):
        sentences.append(f"Ended {pid_list(ended)}.")
    if ending.gone:
        sentences.append(f"Already gone: {pid_list(ending.gone)}.")
    if ending.killed:
        sentences.append(f"SIGTERM was ignored by {pid_list(ending.killed)}, so SIGKILL followed.")
    if ending.survivors:
        sentences.append(
            f"SIGKILL did not end {pid_list(ending.survivors)}. A process that is stuck in the "
            "driver goes only with a GPU reset or a reboot."
        )
    sentences.append(describe_return(freed))
    detached = {pid for each in targets if each.whole for pid in each.holder.detached_pids} - pids
    sentences += describe_remaining(after, detached)
    return Answer(
        status="refused" if ending.survivors else "done", message=" ".join(sentences), freed=freed
    )


def _forked_meanwhile(monitor: Monitor, before: Survey, ended: list[Process]) -> list[Process]:
    """The workers that a job forked after the last look at it, which would keep its memory."""
    now = monitor.snapshot(thorough=True).grouping
    if now is None or before.grouping is None:
        return []
    earlier, known = before.grouping.table, [*now.table.processes.values()]
    # Only where no process of the same lineage was spared, since the fork could be that one's.
    older = [*earlier.processes.values(), *(each for each in known if each.pid in earlier.scanned)]
    pids = {each.pid for each in ended}
    spared = {each.lineage for each in older if each.pid not in pids}
    lineages = {each.lineage for each in ended} - spared - {None}
    forks = (each for each in known if each.forked and each.pid not in earlier.scanned)
    return [each for each in forks if each.lineage in lineages]


def settle(monitor: Monitor, before: Survey, pids: set[int]) -> tuple[Survey, int | None]:
    """Wait briefly for the memory of pids that have ended, and say how much came back."""
    groups = (before.groups[each.id] for each in before.holders if pids.intersection(each.pids))
    owners = pids.union(*(group.dead_owners for group in groups))
    expected = sum(sizes.get(pid) or 0 for sizes in before.sizes.values() for pid in owners)
    on_gpu = _gpus_of(before, pids)
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        after = monitor.snapshot(thorough=True)
        freed = _returned(before, after, pids)
        if (
            not on_gpu
            or freed is None
            or (freed and freed >= expected)
            or time.monotonic() > deadline
        ):
            return after, freed
        time.sleep(0.1)


def _gpus_of(survey: Survey, pids: set[int]) -> set[str]:
    """The GPUs on which these pids hold memory, or may."""
    holders = [each for each in survey.holders if not pids.isdisjoint(each.pids)]
    if any(each.bytes is None and not each.devices for each in holders):
        return {device.uuid for device in survey.devices if device.uuid and not device.error}
    return {uuid for each in holders for uuid in each.devices}


def _returned(before: Survey, after: Survey, pids: set[int]) -> int | None:
    """What the GPUs got back from these pids, whatever other processes did meanwhile."""
    uuids = _gpus_of(before, pids)
    readable = {device.uuid for device in after.devices if not device.error}
    if before.stale or after.stale or not before.devices or not uuids <= readable:
        return None

    # A dead owner leaves the driver's list when the last of its forks has ended.
    dead = before.grouping.listed.dead if before.grouping else frozenset()
    pids = pids | dead.difference(*after.sizes.values())

    def not_held_by_others(survey: Survey) -> int:
        total = 0
        for device in survey.devices:
            if device.uuid in uuids:
                sizes = survey.sizes[device.uuid]
                others = sum(size or 0 for pid, size in sizes.items() if pid not in pids)
                total += max(0, (device.used or 0) - others)
        return total

    return max(0, not_held_by_others(before) - not_held_by_others(after))


def describe_return(freed: int | None) -> str:
    if freed is None:
        return "The driver does not say what came back."
    return f"The GPU got back {format_bytes(freed)}." if freed else "No GPU memory came back."


def describe_remaining(after: Survey, pids: set[int]) -> list[str]:
    return [
        f"{holder.name} ({pid_list(remaining)}) remains on the GPU."
        for holder in after.holders
        if (remaining := sorted(pids.intersection(holder.pids)))
    ]
