"""Which of the driver's pids are processes of ours.

In a container the driver may give the host's pids, or none, and a host's pid can be the number
of an unrelated local process. So a pid counts only as far as the process table bears it out.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..readings import NOTABLE_BYTES, DeviceReading, DriverReading, ProcessTable, Report, Viewer


class Gpu(NamedTuple):
    uuid: str
    number: int
    node: str


@dataclass(frozen=True)
class Listing:
    """The driver's lists, in local pids. It has no sizes, so it seldom changes."""

    trusted: bool  # nothing speaks against the driver's pids
    confirmed: bool  # and a process that it lists, or listed, really has CUDA open
    users: frozenset[int]
    graphics_only: frozenset[int]
    mps: frozenset[int]
    unexplained: tuple[Gpu, ...]  # those with notable memory that is listed under nobody
    accounted: frozenset[str]  # the nodes of the GPUs on which an unlisted process owns nothing


def local_sizes(
    device: DeviceReading, table: ProcessTable, users: frozenset[int]
) -> Mapping[int, int | None]:
    """A device's list, less the pids that are not local users of the GPU."""
    if not table.threads and users.issuperset(device.processes):
        return device.processes
    renamed = ((table.threads.get(pid, pid), size) for pid, size in device.processes.items())
    return {pid: size for pid, size in renamed if pid in users}


def read_listing(
    reading: DriverReading,
    table: ProcessTable,
    reports: Mapping[int, Report],
    viewer: Viewer,
    *,
    stale: bool,
) -> Listing:
    processes, threads, devices = table.processes, table.threads, reading.devices

    def local(pids: Iterable[int]) -> frozenset[int]:
        return frozenset((threads.get(pid, pid) for pid in pids) if threads else pids)

    listed = local(reading.pids())
    graphics_only = local(pid for device in devices for pid in device.graphics_only)
    mps = local(pid for device in devices for pid in device.mps)
    found, impostors, confirmed = set(), False, False
    for pid in listed & processes.keys():
        process = processes[pid]
        if process.has_cuda:
            confirmed = True
        elif process.nodes is not None and not (process.nodes and pid in graphics_only):
            impostors = True
            continue
        found.add(pid)

    missing = listed - processes.keys() - table.former_owners.keys()
    confirmed = confirmed or _dead_owner_is_known(table, missing)
    if table.in_container and impostors:  # then a match, too, may be chance
        confirmed = False
    trusted = stale or not _omits_a_known_context(reading, table, reports, listed)
    if trusted and not confirmed:
        # A program that has opened CUDA for itself, and of which we know no more.
        unlisted = any(
            process.has_cuda and not process.forked and pid not in reports and pid != viewer.pid
            for pid, process in processes.items()
            if pid not in listed
        )
        in_use = any((device.used or 0) >= NOTABLE_BYTES for device in devices)
        trusted = not (
            impostors
            or (listed and table.in_container)
            or (unlisted and not stale and (missing or (in_use and not listed)))
        )
    users = frozenset(found if trusted else ())
    if mps and not trusted:  # any of them may be a client
        mps = frozenset(pid for pid, process in processes.items() if process.has_cuda)
    doubt = stale or not trusted or impostors or (missing and (table.in_container or not confirmed))
    return Listing(
        trusted=trusted,
        confirmed=trusted and confirmed,
        users=users,
        graphics_only=graphics_only,
        mps=mps,
        unexplained=tuple(
            Gpu(device.uuid, device.index, _node(device))
            for device in devices
            if device.uuid and _unlisted_bytes(device, table, users) >= NOTABLE_BYTES
        ),
        accounted=frozenset() if doubt else _accounted(devices),
    )


def _node(device: DeviceReading) -> str:
    return f"nvidia{device.minor}"


def _unlisted_bytes(device: DeviceReading, table: ProcessTable, users: frozenset[int]) -> int:
    return (device.used or 0) - sum(filter(None, local_sizes(device, table, users).values()))


def _accounted(devices: Sequence[DeviceReading]) -> frozenset[str]:
    """MIG instances share a node, so one that cannot be accounted for spoils it for all."""
    return frozenset(map(_node, devices)) - {
        _node(device)
        for device in devices
        if device.error or device.shared or not device.complete or None in device.processes.values()
    }


def _omits_a_known_context(
    reading: DriverReading,
    table: ProcessTable,
    reports: Mapping[int, Report],
    listed: frozenset[int],
) -> bool:
    """Reports are taken before the reading, so the driver must know every context in them."""
    unlisted = [reports[pid] for pid in reports.keys() - listed if pid in table.processes]
    return any(
        device.uuid.partition("-")[2] in report.devices
        for report in unlisted
        for device in reading.devices
        if device.uuid and not device.error
    )


def _dead_owner_is_known(table: ProcessTable, missing: frozenset[int]) -> bool:
    """Whether a dead job's pid is one that we saw alive, or the group of the forks it left."""
    return bool(table.former_owners) or any(
        process.has_cuda and process.forked and process.group in missing
        for process in (table.processes.values() if missing and not table.in_container else ())
    )
