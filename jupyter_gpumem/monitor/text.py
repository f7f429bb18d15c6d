"""A snapshot as the rows of a table."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..core import html
from ..core.sizes import format_bytes
from ..core.text import Row, Section, as_of, format_duration, pid_list, table
from ..machine.readings import Device
from .snapshot import DeviceUse, Holder, Snapshot, anonymous


class Shown(Snapshot):
    """Displayed, and so saved in the notebook, it has a time and leaves out other users' names."""

    def __repr__(self) -> str:
        return f"{snapshot_text(anonymous(self))}\n{as_of(self.time)}"

    def _repr_html_(self) -> str:
        shown = anonymous(self)
        return html.table(notices(shown), sections(shown), [as_of(self.time)])


def notices(snapshot: Snapshot) -> list[str]:
    lines = [problem.message for problem in snapshot.problems]
    if snapshot.stale and snapshot.devices:
        lines.append(f"These figures are stale: they are {format_duration(snapshot.age)} old.")
    return lines


def sections(snapshot: Snapshot) -> list[Section]:
    found = [_device_section(device, snapshot.holders) for device in snapshot.devices]
    rest = [_row(holder, None, None) for holder in snapshot.holders if not holder.devices]
    if rest:
        known = all(holder.bytes == 0 for holder in snapshot.holders if not holder.devices)
        title = "Not on a GPU" if known else "Other" if snapshot.devices else "Kernels"
        found.append(Section(title, "", rest))
    return found


def _device_section(device: Device, holders: Sequence[Holder]) -> Section:
    title = f"GPU {device.index}  {device.name}"
    if device.error:
        return Section(title, device.error, [])
    summary = (
        f"{format_bytes(device.used)} used of {format_bytes(device.total)}, "
        f"{format_bytes(device.free)} free"
    )
    if device.utilization is not None:
        summary += f", load {device.utilization}%"
    if device.shared:
        summary += " (memory shared with the system)"
    uses = [(each, use) for each in holders if (use := each.devices.get(device.uuid or ""))]
    uses.sort(key=lambda pair: -(pair[1].bytes or 0))
    rows = [_row(holder, use, device) for holder, use in uses]
    if device.unattributed:
        details = "the system's own use" if device.shared else "listed under no process"
        share = device.unattributed / device.total if device.total else None
        rows.append(Row("unattributed", format_bytes(device.unattributed), details, (), share))
    return Section(title, summary, rows)


def _row(holder: Holder, use: DeviceUse | None, device: Device | None) -> Row:
    details = ["this kernel"] if holder.current else []
    if holder.stray:
        details.append("stray")
    if holder.state and not holder.current:
        idle = f" {format_duration(holder.idle_seconds)}" if holder.idle_seconds else ""
        details.append(holder.state + idle)
    if parked := use.parked if use else holder.parked_bytes:
        details.append(f"parked, {format_bytes(parked)} in RAM")
    if holder.foreign and holder.user:
        details.append(f"user {holder.user}")
    if use and use.source == "framework":
        details.append("the framework's own figure")
    if use and use.allocated is not None:
        details.append(f"{format_bytes(use.allocated)} in use")
    if use and use.cached is not None:
        details.append(f"{format_bytes(use.cached)} cached")
    if use and use.counted_at:
        details.append(f"counted {format_duration(max(0, time.time() - use.counted_at))} ago")
    if limit := format_bytes(use.limit) if use and use.limit else holder.limit:
        details.append(f"limit {limit}")
    if len(holder.pids) > 5:
        details.append(f"{pid_list(holder.pids[:4])} and {len(holder.pids) - 4} more")
    elif holder.pids:
        details.append(pid_list(holder.pids))
    total = device.total if device else None
    problem = holder.limit_problem and f"The limit is not in force: {holder.limit_problem}."
    return Row(
        name=holder.name,
        amount=_amount(holder, use, device),
        details=", ".join(details),
        remarks=tuple(filter(None, (holder.stray, holder.note, problem))),
        share=use.bytes / total if use and use.bytes and total else None,
        current=holder.current,
    )


def _amount(holder: Holder, use: DeviceUse | None, device: Device | None) -> str:
    if use is None or device is None:
        return f"{format_bytes(holder.host_bytes)} RAM" if holder.pids else "unknown"
    if use.source == "unattributed":
        return f"up to {format_bytes(device.unattributed)}"
    return format_bytes(use.bytes)


def snapshot_text(snapshot: Snapshot) -> str:
    return table(notices(snapshot), sections(snapshot))
