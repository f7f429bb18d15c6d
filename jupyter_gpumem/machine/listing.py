"""Which of the driver's pids are processes of ours.

In a container the driver may give the host's pids, or none, and a host's pid can be the number
of an unrelated local process. So a pid counts only as far as the process table bears it out.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .readings import NOTABLE_BYTES, DeviceReading, DriverReading, ProcessTable, Report


@dataclass(frozen=True)
class Listing:
    """The driver's lists, in local pids. It has no sizes, so it seldom changes."""

    trusted: bool  # nothing speaks against the driver's pids
    confirmed: bool  # and a process that it lists, or listed, really has CUDA open
    users: frozenset[int]
    graphics_only: frozenset[int]
    mps: frozenset[int]
    unexplained: tuple[tuple[int, int | None], ...]  # index and minor of a GPU with such memory
    sized: bool  # every listed process has a size, and the totals are the GPU's own


def local_sizes(
    device: DeviceReading, table: ProcessTable, users: frozenset[int]
) -> dict[int, int | None]:
    """A device's list, less the pids that are not local users of the GPU."""
    if not table.threads and users.issuperset(device.processes):
        return dict(device.processes)
    renamed = ((table.threads.get(pid, pid), size) for pid, size in device.processes.items())
    return {pid: size for pid, size in renamed if pid in users}


def read_listing(
    reading: DriverReading, table: ProcessTable, reports: Mapping[int, Report], *, stale: bool
) -> Listing:
    processes, devices = table.processes, reading.devices
    listed = {table.threads.get(pid, pid) for pid in reading.pids()}
    graphics_only = frozenset().union(*(device.graphics_only for device in devices))
    users, impostors, confirmed = set(), False, False
    for pid in listed & processes.keys():
        process = processes[pid]
        if process.has_cuda:
            confirmed = True
        elif process.nodes is not None and not (process.nodes and pid in graphics_only):
            impostors = True
            continue
        users.add(pid)

    trusted = stale or not _omits_a_known_context(reading, table, reports, listed)
    missing = listed - processes.keys()
    confirmed = confirmed or _dead_owner_is_known(table, missing)
    if trusted and not confirmed:
        # A program that has opened CUDA for itself, and of which we know no more.
        unlisted = any(
            process.has_cuda and not process.forked and process.pid not in reports
            for process in processes.values()
        )
        in_use = any((device.used or 0) >= NOTABLE_BYTES for device in devices)
        trusted = not (
            impostors
            or (listed and table.in_container)
            or (unlisted and (missing or (in_use and not listed)))
        )
    local = frozenset(users if trusted else ())
    return Listing(
        trusted=trusted,
        confirmed=trusted and confirmed,
        users=local,
        graphics_only=graphics_only,
        mps=frozenset().union(*(device.mps for device in devices)) if trusted else frozenset(),
        unexplained=tuple(
            (device.index, device.minor)
            for device in devices
            if (device.used or 0) - sum(filter(None, local_sizes(device, table, local).values()))
            >= NOTABLE_BYTES
        ),
        sized=not any(device.shared or None in device.processes.values() for device in devices)
        and (confirmed or not missing),
    )


def _omits_a_known_context(
    reading: DriverReading, table: ProcessTable, reports: Mapping[int, Report], listed: set[int]
) -> bool:
    """Reports are taken before the reading, so the driver must know every context in them."""
    unlisted = [reports[pid] for pid in reports.keys() - listed if pid in table.processes]
    return any(
        device.uuid.partition("-")[2] in report.devices
        for report in unlisted
        for device in reading.devices
        if device.uuid and not device.error
    )


def _dead_owner_is_known(table: ProcessTable, missing: set[int]) -> bool:
    """Whether a dead job's pid is one that we saw alive, or the group of the forks it left."""
    return bool(table.former_owners) or any(
        process.has_cuda and process.forked and process.group in missing
        for process in (table.processes.values() if missing else ())
    )
