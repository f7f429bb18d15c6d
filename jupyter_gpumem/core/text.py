"""A snapshot as rows, and those rows as a table for a terminal."""

from __future__ import annotations

import time
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..machine.readings import Device
from ..monitor.snapshot import DeviceUse, Holder, Snapshot
from .sizes import format_bytes


class Row(NamedTuple):
    name: str
    amount: str
    details: str
    remarks: tuple[str, ...] = ()
    share: float | None = None  # of the GPU
    current: bool = False
    code: tuple[str, ...] = ()  # lines to paste


class Section(NamedTuple):
    title: str
    summary: str
    rows: list[Row]
    bar: Mapping[str, int] = {}  # the bytes of each segment of a stacked bar


def printable(text: str) -> str:
    """A name as text: it may hold escape codes, line breaks or a change of direction."""
    return "".join(
        character
        if character.isprintable() or unicodedata.category(character) == "Zs"
        else ascii(character)[1:-1]
        for character in text
    )


def pid_list(pids: Sequence[int]) -> str:
    return f"pid{'s' if len(pids) > 1 else ''} {', '.join(map(str, pids))}"


def format_duration(seconds: float) -> str:
    for unit, length, shown_from in (("d", 86400, 2), ("h", 3600, 1), ("min", 60, 1)):
        if seconds >= length * shown_from:
            return f"{int(seconds // length)} {unit}"
    return f"{int(seconds)} s"


def as_of(moment: float) -> str:
    return time.strftime("As of %Y-%m-%d %H:%M:%S %Z.", time.localtime(moment))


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
    if holder.parked_bytes:
        details.append(f"parked, {format_bytes(holder.parked_bytes)} in RAM")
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


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(each) else 2 if unicodedata.east_asian_width(each) in "WF" else 1
        for each in text
    )


def table(leading: Sequence[str], parts: Sequence[Section], trailing: Sequence[str] = ()) -> str:
    rows = [row for section in parts for row in section.rows]
    name_width = min(48, max((_width(printable(row.name)) for row in rows), default=0))
    amount_width = max((len(row.amount) for row in rows), default=0)
    lines = list(leading)
    for section in parts:
        lines.append(f"{section.title}  {section.summary}")
        if section.bar:
            lines.append(
                "  " + " | ".join(f"{name} {format_bytes(n)}" for name, n in section.bar.items())
            )
        for row in section.rows:
            name = printable(row.name)
            padding = " " * (name_width - _width(name))
            mark = "*" if row.current else " "
            lines.append(f"{mark} {name}{padding}  {row.amount:>{amount_width}}  {row.details}")
            lines += (f"      {remark}" for remark in (*row.remarks, *row.code))
    return "\n".join(printable(line).rstrip() for line in (*lines, *trailing))


def snapshot_text(snapshot: Snapshot) -> str:
    return table(notices(snapshot), sections(snapshot))
