"""The few lines under an out-of-memory traceback: the cause that applies, and what helps."""

from __future__ import annotations

from ..kernel.protocol import Shortage
from ..kernel.sizes import MIB, format_bytes
from ..machine.readings import NOTABLE_BYTES, Device
from ..monitor.snapshot import DeviceUse, Holder, Snapshot, anonymous
from ..render.text import format_duration, printable
from . import local

_WORTH_NAMING = 0.1  # of the GPU
_SLACK = 64 * MIB  # allocators round a request up, and the driver keeps a little back
_SMALLER = "try a smaller batch or model"


def hint(shortage: Shortage) -> str:
    snapshot = anonymous(local.monitor().snapshot(thorough=True))
    pinned = local.session().pinned_by_traceback()
    lines = [] if snapshot.stale else _causes(snapshot, shortage, pinned)
    if pinned:
        lines.append(f"this traceback now pins {format_bytes(pinned)}: `%gpumem free`")
    lines = lines or ["see what holds the memory: `%gpumem why`"]
    return "\n".join(printable(f"gpumem: {line}") for line in lines)


def _room_under_limit(use: DeviceUse) -> float:
    if use.limit is None:
        return float("inf")
    if use.allocated is None or use.cached is None:
        return use.limit - (use.bytes or 0)
    return use.limit - use.allocated - use.cached


def _causes(snapshot: Snapshot, shortage: Shortage, pinned: int) -> list[str]:
    """At most three lines, about the GPU on which this kernel has least room."""
    me = next((holder for holder in snapshot.holders if holder.current), None)
    devices = [device for device in snapshot.devices if device.free is not None]
    if me is None or not devices:
        return []
    nothing = DeviceUse(0, "driver")
    uses = [(each, use) for each in devices if (use := me.devices.get(each.uuid or ""))]
    device, use = min(
        uses or [(device, nothing) for device in devices],  # not even the context fitted
        key=lambda pair: min(pair[0].free or 0, _room_under_limit(pair[1])),
    )
    free, requested = device.free or 0, shortage["requested"]
    if requested and device.total and requested > device.total:
        return [f"{format_bytes(requested)} was asked for, more than the whole GPU: {_SMALLER}"]
    fits = requested is not None and requested + _SLACK < free
    # A higher limit helps only if the GPU has the room.
    if _room_under_limit(use) < free and (fits or (requested is None and free > _SLACK)):
        restart = "restart, and " if shortage["limit_is_fixed"] else ""
        return [
            f"your own limit of {format_bytes(use.limit)} was reached; the GPU has "
            f"{format_bytes(free)} free: {restart}raise it with `%gpumem limit`"
        ]
    if fits:
        line = f"the GPU has {format_bytes(free)} free, but {shortage['framework']} stopped at "
        if shortage["limit_is_fixed"]:
            return [f"{line}its own share: restart, and run `%gpumem limit 1` first"]
        return [f"{line}a cap of its own, or the memory was taken a moment ago: `%gpumem limit`"]
    notable = max(NOTABLE_BYTES, _WORTH_NAMING * (device.total or 0))
    lines = _others(snapshot, device, notable)
    in_use = (use.bytes or 0) if use.allocated is None else use.allocated
    if in_use - pinned >= notable:
        lines.append(f"this kernel holds {format_bytes(use.bytes or in_use)}: `%gpumem why`")
    if lines or pinned >= notable:
        return lines
    return [f"GPU {device.index} has {format_bytes(free)} free, which was too little: {_SMALLER}"]


def _others(snapshot: Snapshot, device: Device, notable: float) -> list[str]:
    uses = [
        (use, holder)
        for holder in snapshot.holders
        if not holder.current and (use := holder.devices.get(device.uuid or ""))
    ]
    held = [(use.bytes, holder) for use, holder in uses if use.bytes and use.bytes >= notable]
    causes = [(size, _describe(holder, size)) for size, holder in held]
    if device.unattributed and device.unattributed >= notable and not device.shared:
        amount = format_bytes(device.unattributed)
        line = f"{amount} is held by processes that cannot be seen from here: `%gpumem`"
        causes.append((device.unattributed, line))
    return [line for _, line in sorted(causes, reverse=True)[:2]]


def _describe(holder: Holder, size: int) -> str:
    idle = f", idle for {format_duration(holder.idle_seconds)}," if holder.idle_seconds else ""
    if holder.stray and holder.kind == "process":
        return f"workers left by a dead job hold {format_bytes(size)}: `%gpumem kill --strays`"
    if holder.foreign:
        remedy = "only its owner can stop it"
    elif holder.stray and holder.state == "idle":
        remedy = "it is a stray, `%gpumem kill --strays`"
    elif holder.kind == "kernel" and not holder.stray:
        remedy = "free or stop it in the GPU sidebar, or with `%gpumem watch`"
    else:
        remedy = f"`%gpumem kill {holder.pids[0]}`"
    return f"{holder.name}{idle} holds {format_bytes(size)}: {remedy}"
