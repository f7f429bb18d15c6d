"""The few lines under an out-of-memory traceback: the cause that applies, and what helps."""

from __future__ import annotations

from ..kernel.sizes import format_bytes
from ..machine.readings import NOTABLE_BYTES
from ..machine.snapshot import Device, DeviceUse, Holder, Snapshot, anonymous
from ..overview.text import format_duration, printable
from . import here

_WORTH_NAMING = 0.1  # of the GPU


def hint() -> str:
    snapshot = anonymous(here.monitor().snapshot(thorough=True))
    lines = [] if snapshot.stale else _causes(snapshot)
    if pinned := here.session().pinned_by_traceback():
        lines.append(f"this traceback now pins {format_bytes(pinned)}: `%gpumem free`")
    lines = lines or ["see what holds the memory: `%gpumem why`"]
    return "\n".join(printable(f"gpumem: {line}") for line in lines)


def _room_under_limit(use: DeviceUse) -> float:
    if use.limit is None:
        return float("inf")
    if use.allocated is None or use.cached is None:
        return use.limit - (use.bytes or 0)
    return use.limit - use.allocated - use.cached


def _causes(snapshot: Snapshot) -> list[str]:
    """At most three lines, about the GPU on which this kernel has least room."""
    me = next((holder for holder in snapshot.holders if holder.current), None)
    devices = [device for device in snapshot.devices if device.free is not None]
    if me is None or not devices:
        return []
    nothing = DeviceUse(0, "driver")
    uses = [(each, me.devices[each.uuid]) for each in devices if each.uuid in me.devices]
    device, use = min(
        uses or [(device, nothing) for device in devices],  # not even the context fitted
        key=lambda pair: min(pair[0].free or 0, _room_under_limit(pair[1])),
    )
    if _room_under_limit(use) < (device.free or 0):
        return [
            f"your own limit of {format_bytes(use.limit)} was reached; the GPU has "
            f"{format_bytes(device.free)} free: raise it with `%gpumem limit`"
        ]
    notable = max(NOTABLE_BYTES, _WORTH_NAMING * (device.total or 0))
    lines = _others(snapshot, device, notable)
    if (use.allocated or use.bytes or 0) >= notable:
        lines.append(f"this kernel holds {format_bytes(use.bytes)}: `%gpumem why`")
    return lines or [
        f"GPU {device.index} has {format_bytes(device.free)} free, and the request was larger: "
        "try a smaller batch or model"
    ]


def _others(snapshot: Snapshot, device: Device, notable: float) -> list[str]:
    uses = [
        (holder.devices[device.uuid], holder)
        for holder in snapshot.holders
        if device.uuid in holder.devices and not holder.current
    ]
    held = [(use.bytes, holder) for use, holder in uses if use.bytes and use.bytes >= notable]
    causes = [(size, _describe(holder, size)) for size, holder in held]
    if device.unattributed and device.unattributed >= notable and not device.shared:
        amount = format_bytes(device.unattributed)
        if any(holder.stray and use.source == "unattributed" for use, holder in uses):
            line = f"workers left by a dead job hold up to {amount}: `%gpumem kill --strays`"
        else:
            line = f"{amount} is held by processes that cannot be seen from here: `%gpumem`"
        causes.append((device.unattributed, line))
    return [line for _, line in sorted(causes, reverse=True)[:2]]


def _describe(holder: Holder, size: int) -> str:
    idle = f", idle for {format_duration(holder.idle_seconds)}," if holder.idle_seconds else ""
    if holder.foreign:
        remedy = "only its owner can stop it"
    elif holder.stray:
        remedy = "it is a stray, `%gpumem kill --strays`"
    elif holder.kind == "kernel":
        remedy = "free or stop it in the GPU sidebar, or with `%gpumem watch`"
    else:
        remedy = f"`%gpumem kill {holder.pids[0]}`"
    return f"{holder.name}{idle} holds {format_bytes(size)}: {remedy}"
