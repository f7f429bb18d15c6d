"""From readings to a snapshot in which every byte is accounted for."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..machine.attribution.driver_pids import Listing, local_sizes, read_listing
from ..machine.attribution.groups import Census, Group, take_census
from ..machine.attribution.refusals import refusal
from ..machine.readings import (
    DeviceReading,
    DriverReading,
    Kernel,
    Problem,
    ProcessTable,
    Report,
    Viewer,
)
from .snapshot import OTHER_USER, Device, DeviceUse, Holder, Snapshot

_PIDS_NOT_OURS = Problem(
    "pids-not-ours",
    "The driver gives no process ids from here, as is common in a container, so memory is "
    "unattributed and kernels show their framework's own figure. "
    "Sharing the host's process ids (docker run --pid=host) cures it.",
)
_NO_SIZES = Problem(
    "no-sizes",
    "The driver gives no size for each process, as on Windows and WSL2, so kernels show "
    "their framework's own figure and other processes show as unknown.",
)


def attribute(
    reading: DriverReading,
    table: ProcessTable,
    kernels: Sequence[Kernel],
    reports: Mapping[int, Report],
    viewer: Viewer,
    *,
    now: float,
    stale: bool = False,
) -> Snapshot:
    listing = read_listing(reading, table, reports, viewer, stale=stale)
    by_pid = {kernel.pid: kernel for kernel in kernels if kernel.pid}
    census, outlines, owner = _outlines(table, listing, frozenset(by_pid), viewer)

    uses: dict[Group, dict[str, DeviceUse]] = {group: {} for group in outlines}
    sizes = {
        device.uuid: local_sizes(device, table, listing.users)
        for device in reading.devices
        if device.uuid
    }
    for uuid, listed in sizes.items():
        for pid, size in listed.items():
            held = uses[owner[pid]]
            held[uuid] = DeviceUse(
                _sum([held[uuid].bytes, size]) if uuid in held else size, "driver"
            )
    inside = {owner[pid]: reports[pid] for pid in sorted(reports, reverse=True) if pid in owner}

    holders = []
    for group, outline in outlines.items():
        kernel, report, held = by_pid.get(group.root.pid), inside.get(group), uses[group]
        if report:
            _add_own_figures(held, report, reading.devices)
        for gpu in group.suspected_gpus:
            held.setdefault(gpu.uuid, DeviceUse(None, "unattributed"))
        if held:
            total = _sum([use.bytes for use in held.values()])
        elif (report and report.devices) or not census.holders.isdisjoint(outline.pids):
            total = None
        elif _always_shown(outline, kernel, viewer):
            total = 0 if reading.devices and listing.trusted else None
        else:
            continue
        holder = outline._replace(bytes=total, devices=held)
        if kernel and not kernel.has_session:  # a notebook's session comes only after the start
            kernel = replace(kernel, name=group.root.notebook or kernel.name)
        if kernel or report:
            holder = _with_kernel(holder, kernel, report, now)
        holders.append(holder)
    holders += (
        _elsewhere(kernel, now)
        for kernel in kernels
        if kernel.managed and kernel.pid not in table.processes
    )
    holders.sort(key=lambda holder: (-(holder.bytes or 0), holder.name, holder.id))
    return Snapshot(
        time=reading.time,
        stale=stale,
        age=max(0.0, now - reading.time),
        problems=tuple(_problems(reading, listing)),
        devices=_devices(reading, holders),
        holders=tuple(holders),
        _census=census,
        _sizes=sizes,
    )


def _sum(figures: list[int | None]) -> int | None:
    return None if None in figures else sum(filter(None, figures))


@functools.lru_cache(maxsize=1)
def _outlines(
    table: ProcessTable, listing: Listing, kernels: frozenset[int], viewer: Viewer
) -> tuple[Census, dict[Group, Holder], dict[int, Group]]:
    """All that does not depend on sizes, and so is the same from one poll to the next."""
    census = take_census(table, listing, kernels, viewer)
    owner = {member.pid: group for group in census.groups for member in group.members}
    return census, {group: _outline(group, census) for group in census.groups}, owner


def holder_id(group: Group) -> str:
    return f"{group.root.pid}-{group.root.start}"


def _outline(group: Group, census: Census) -> Holder:
    root, members = group.root, group.members
    foreign, reason = census.is_foreign(root), refusal(census, group, members)
    pids = tuple(sorted(member.pid for member in members))
    working = [member.working for member in members]
    state = "busy" if any(working) else None if None in working else "idle"
    name, note = root.name, None
    if group.is_kernel:
        name = f"{OTHER_USER}'s kernel" if foreign else root.notebook or root.name
    elif foreign:
        name = f"{OTHER_USER}'s process" if root.connection else name
    elif group.stray:
        name = f"workers of {root.notebook if root.connection and root.notebook else name}"
        note = root.notebook and f"Started from {root.notebook}."
    elif root.notebook:
        state, note = "detached", f"Detached from {root.notebook}."
    elif group.suspected_gpus:
        note = "It has the GPU open, and may hold some of the unattributed memory."
    return Holder(
        id=holder_id(group),
        kind="kernel" if group.is_kernel else "process",
        name=name,
        user=root.hub_user or root.user,
        pids=pids,
        state=state,
        stray=None if foreign else group.stray,
        actions=() if reason else ("stop",),
        host_bytes=_sum([member.rss for member in members]),
        note=note,
        unavailable={"stop": reason} if reason else {},
        detached_pids=tuple(each.pid for each in members if group.is_detached(each, census.table)),
        foreign=foreign,
        current=census.viewer.is_kernel and census.viewer.pid in pids,
    )


def _always_shown(outline: Holder, kernel: Kernel | None, viewer: Viewer) -> bool:
    """Whether a kernel with no GPU memory is the viewer's business."""
    if kernel is None:
        return outline.current
    return kernel.managed or not (viewer.is_server or outline.foreign)


def _add_own_figures(
    held: dict[str, DeviceUse], report: Report, devices: Iterable[DeviceReading]
) -> None:
    for device in devices:
        uuid = device.uuid or ""
        own = report.devices.get(uuid.partition("-")[2])
        if own is None or device.error:
            continue
        size, source = held.get(uuid, DeviceUse(None, "driver"))[:2]
        if size is None and own.allocated is not None:
            size, source = own.allocated + (own.cached or 0), "framework"
        held[uuid] = DeviceUse(size, source, own.allocated, own.cached, own.limit)


def _with_kernel(
    holder: Holder, kernel: Kernel | None, report: Report | None, now: float
) -> Holder:
    state, since = holder.state, None
    if report:
        # Between cells, a stray's threads and children can still be at work.
        busy = report.busy or (holder.stray and state == "busy")
        state, since = "busy" if busy else "idle", report.idle_since
        holder = holder._replace(limit=report.limit, limit_problem=report.limit_problem)
    if kernel:
        since = kernel.last_activity or since
        if kernel.managed or not report or (state == "idle" and kernel.state == "unused"):
            state = kernel.state
        if not holder.foreign:
            holder = holder._replace(name=kernel.name, kernel_id=kernel.id)
        if kernel.managed:
            holder = holder._replace(path=kernel.path)
    idle = max(0.0, now - since) if since and state in ("idle", "unused") else None
    return holder._replace(state=state, idle_seconds=idle)


def _elsewhere(kernel: Kernel, now: float) -> Holder:
    """A managed kernel with no process here: remote, or between two lives."""
    note = None if kernel.pid else "Remote: it runs on another machine, whose GPUs are not shown."
    holder = Holder(id=f"{kernel.id}-{kernel.launches}", kind="kernel", name=kernel.name, note=note)
    return _with_kernel(holder, kernel, None, now)


def _devices(reading: DriverReading, holders: list[Holder]) -> tuple[Device, ...]:
    known = {device.uuid: 0 for device in reading.devices}
    for holder in holders:
        for uuid, use in holder.devices.items():
            known[uuid] += use.bytes or 0
    return tuple(
        Device(
            index=device.index,
            uuid=device.uuid,
            name=device.name,
            total=device.total,
            reserved=device.reserved,
            used=device.used,
            free=device.free,
            unattributed=None if device.used is None else max(0, device.used - known[device.uuid]),
            utilization=device.utilization,
            error=device.error,
            shared=device.shared,
        )
        for device in reading.devices
    )


def _problems(reading: DriverReading, listing: Listing) -> Iterable[Problem]:
    if reading.problem:
        yield reading.problem
    if not listing.trusted:
        yield _PIDS_NOT_OURS
    elif any(None in device.processes.values() for device in reading.devices):
        yield _NO_SIZES
