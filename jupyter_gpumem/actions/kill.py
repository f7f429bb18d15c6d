"""Stopping holders by signal: choosing what will end, ending it, and measuring the result."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..kernel.sizes import format_bytes, known_sum
from ..machine.attribution.groups import Census, Group
from ..machine.attribution.refusals import refusal
from ..machine.processes import signals
from ..machine.readings import Process
from ..monitor.holders import holder_id
from ..monitor.monitor import Monitor
from ..monitor.snapshot import Holder, Snapshot, find
from ..render.text import pid_list, printable

DONE, FAILED, REFUSED = 0, 1, 3  # argparse exits with 2
_WATCH_SECONDS = 0.5  # long enough to tell whether a process is working
_SETTLE_SECONDS = 2.0  # the driver releases a dead process's memory a little later


class RefusedError(Exception):
    """The message says why nothing was done."""


class Target(NamedTuple):
    holder: Holder
    members: list[Process]
    whole: bool  # the holder, less what is detached from it; otherwise a job that a kernel started


class Outcome(NamedTuple):
    ended: bool
    message: str
    freed: int | None

    def to_dict(self) -> dict[str, object]:
        status = "done" if self.ended else "refused"
        return {"status": status, "message": self.message, "freed": self.freed}


def _group(snapshot: Snapshot, pid: int) -> tuple[Census, Group, Holder]:
    census = snapshot._census
    if census is None or snapshot.stale:
        raise RefusedError("the driver is not answering, so nothing can be shown to hold a GPU")
    for group in census.groups:
        holder = find(snapshot, holder_id(group))
        if holder and pid in holder.pids:
            return census, group, holder
    if pid in census.protected:
        raise RefusedError(f"pid {pid} {census.protected[pid]}")
    raise RefusedError(f"pid {pid} cannot be shown to hold GPU memory")


def target_of(snapshot: Snapshot, pid: int, *, whole: bool = False, force: bool = False) -> Target:
    """What ends with a pid: its holder or, below a kernel, only the job that it belongs to."""
    census, group, holder = _group(snapshot, pid)
    process = census.table.processes[pid]
    is_the_kernel = pid == group.root.pid or (
        not process.forked and (process.connection or pid == census.viewer.pid)
    )
    whole = bool(whole or is_the_kernel or group.stray or not group.is_kernel)
    if whole:
        members = [each for each in group.members if each.pid not in holder.detached_pids]
    else:
        members = _job_of(process, group, census)
    if reason := refusal(census, group, members, force=force):
        raise RefusedError(reason)
    return Target(holder, members, whole)


def _job_of(process: Process, kernel: Group, census: Census) -> list[Process]:
    """A kernel's child with its descendants, and with the job that forked it, if one did."""
    for above in census.table.ancestry(process.ppid):
        forked_by_a_job = process.forked and above.lineage == process.lineage
        if not forked_by_a_job or above.connection or above not in kernel.members:
            break
        if above.pid in (kernel.root.pid, census.viewer.pid):
            break
        process = above
    return [each for each in kernel.members if process in census.table.ancestry(each.pid)]


def stop_confirmed(monitor: Monitor, holder_id: str, pids: Sequence[int], *, bulk: bool) -> Outcome:
    """Stop a holder for a panel, which has shown these pids."""
    snapshot = _watch(monitor) if bulk else monitor.snapshot(thorough=True)
    holder = find(snapshot, holder_id)
    if holder is None or not holder.pids or not set(holder.pids) <= set(pids):
        raise RefusedError("its processes have changed since you confirmed")
    if bulk and not holder.stray:
        raise RefusedError(f"{holder.name} is not a stray, so it was left alone")
    if bulk and _may_be_working(holder, snapshot):
        raise RefusedError(f"{holder.name} is still working, so it was left alone")
    return stop(monitor, [target_of(snapshot, holder.pids[0], whole=True)])


def _watch(monitor: Monitor) -> Snapshot:
    monitor.snapshot(thorough=True)
    time.sleep(_WATCH_SECONDS)
    return monitor.snapshot(thorough=True)


def _may_be_working(holder: Holder, snapshot: Snapshot) -> bool:
    _, group, _ = _group(snapshot, holder.pids[0])
    return holder.state != "idle" or any(each.working is not False for each in group.members)


def stop(monitor: Monitor, targets: Sequence[Target]) -> Outcome:
    processes = list({each.pid: each for target in targets for each in target.members}.values())
    pids = {process.pid for process in processes}
    before = monitor.snapshot(thorough=True)
    ending = signals.end(processes)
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
    return Outcome(not ending.survivors, " ".join(sentences), freed)


def settle(monitor: Monitor, before: Snapshot, pids: set[int]) -> tuple[Snapshot, int | None]:
    """Wait briefly for the memory of pids that have ended, and say how much came back."""
    expected = sum(sizes.get(pid) or 0 for sizes in before._sizes.values() for pid in pids)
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


def _gpus_of(snapshot: Snapshot, pids: set[int]) -> set[str]:
    """The GPUs on which these pids hold memory, or may."""
    holders = [each for each in snapshot.holders if not pids.isdisjoint(each.pids)]
    if any(each.bytes is None and not each.devices for each in holders):
        return {device.uuid for device in snapshot.devices if device.uuid and not device.error}
    return {uuid for each in holders for uuid in each.devices}


def _returned(before: Snapshot, after: Snapshot, pids: set[int]) -> int | None:
    """What the GPUs got back from these pids, whatever other processes did meanwhile."""
    uuids = _gpus_of(before, pids)
    readable = {device.uuid for device in after.devices if not device.error}
    if before.stale or after.stale or not before.devices or not uuids <= readable:
        return None

    def theirs_or_nobodys(snapshot: Snapshot) -> int:
        total = 0
        for device in snapshot.devices:
            if device.uuid in uuids:
                sizes = snapshot._sizes[device.uuid]
                others = sum(size or 0 for pid, size in sizes.items() if pid not in pids)
                total += max(0, (device.used or 0) - others)
        return total

    return max(0, theirs_or_nobodys(before) - theirs_or_nobodys(after))


def describe_return(freed: int | None) -> str:
    if freed is None:
        return "The driver does not say what came back."
    return f"The GPU got back {format_bytes(freed)}." if freed else "No GPU memory came back."


def describe_remaining(after: Snapshot, pids: set[int]) -> list[str]:
    return [
        f"{holder.name} ({pid_list(remaining)}) remains on the GPU."
        for holder in after.holders
        if (remaining := sorted(pids.intersection(holder.pids)))
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pids", nargs="*", type=int, metavar="PID", help="any pid of a holder")
    parser.add_argument("--strays", action="store_true", help="every stray that is not working")
    parser.add_argument("--yes", action="store_true", help="do not ask")
    parser.add_argument("--force", action="store_true", help="also a live server's kernel")


def ask() -> bool:
    try:
        return input("End them? [y/N] ").strip().lower() in ("y", "yes")
    except (EOFError, OSError, NotImplementedError):  # there is nobody to ask
        return False


def kill(
    monitor: Monitor,
    pids: Sequence[int] | None,
    *,
    force: bool,
    say: Callable[[str], None],
    confirm: Callable[[], bool],
) -> int:
    """The `kill` command, for pids or with None for the strays. Return its exit status."""
    try:
        if pids is None:
            snapshot, targets = _strays(monitor, say)
        else:
            snapshot = monitor.snapshot(thorough=True)
            found = (target_of(snapshot, pid, force=force) for pid in pids)
            targets = list({target.members[0].pid: target for target in found}.values())
    except RefusedError as error:
        say(f"Refused: {printable(str(error))}. Nothing was ended.")
        return REFUSED
    if not targets:
        left_out = any(holder.stray for holder in snapshot.holders)
        say("Nothing was ended." if left_out else "There are no strays.")
        return REFUSED if left_out else DONE
    say("\n".join(["This will end:", *(_describe(target, snapshot) for target in targets)]))
    if not confirm():
        say("Not confirmed, so nothing was ended.")
        return REFUSED
    outcome = stop(monitor, targets)
    say(printable(outcome.message))
    return DONE if outcome.ended else FAILED


def _strays(monitor: Monitor, say: Callable[[str], None]) -> tuple[Snapshot, list[Target]]:
    snapshot, targets = _watch(monitor), []
    if snapshot.stale:
        raise RefusedError("the driver is not answering, so no stray can be proven")
    for holder in snapshot.holders:
        suspected = any(use.source == "unattributed" for use in holder.devices.values())
        if not (holder.stray or suspected):
            continue
        try:
            if not holder.stray:
                raise RefusedError("nothing proves that it is a stray; name its pid to stop it")
            if _may_be_working(holder, snapshot):
                raise RefusedError("it is still working; name its pid to stop it")
            targets.append(target_of(snapshot, holder.pids[0], whole=True))
        except RefusedError as error:
            say(printable(f"Leaving out {holder.name} ({pid_list(holder.pids)}): {error}."))
    return snapshot, targets


def _describe(target: Target, snapshot: Snapshot) -> str:
    holder, pids = target.holder, sorted(member.pid for member in target.members)
    name, memory, remark = holder.name, format_bytes(holder.bytes), holder.stray or holder.note
    if len(pids) < len(holder.pids):
        figures = [sizes[pid] for sizes in snapshot._sizes.values() for pid in pids if pid in sizes]
        memory = format_bytes(known_sum(figures))
    if not target.whole:
        name = f"{target.members[0].name}, started by {holder.name}"
    elif holder.kind == "kernel" and not holder.stray:
        remark = "Its variables will be lost, and its server may start a new kernel."
    suspected = [
        device.unattributed or 0
        for device in snapshot.devices
        if (use := holder.devices.get(device.uuid or "")) and use.source == "unattributed"
    ]
    if suspected:
        memory = f"up to {format_bytes(sum(suspected))}, unattributed"
    lines = [f"  {name}  ({pid_list(pids)})  {memory}", *([f"    {remark}"] if remark else [])]
    return "\n".join(map(printable, lines))
