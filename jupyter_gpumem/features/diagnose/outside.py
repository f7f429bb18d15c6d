"""The actions beyond the kernel's own memory: its cap, its children, neighbours and other GPUs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...core import remedies
from ...core.messages import CauseCode, Cost, Gpu
from ...core.remedies import button, make
from ...core.sizes import MIB, format_bytes
from ...core.text import format_duration
from ...monitor.snapshot import DeviceUse, Holder
from ..limit import visible_devices
from ..limit.visible_devices import VISIBLE
from .plan import CONTEXT, TOLERANCE, Action, Shortfall

_GROWTH = "%gpumem growth on"
_WAIT = "Wait for room with {}."


class Neighbours(NamedTuple):
    holders: Sequence[Holder] = ()  # without the kernel that failed
    unattributed: Mapping[str | None, int | None] = {}  # by UUID
    pools: Mapping[str, str] = {}  # by holder id: the framework whose pool it has
    parkable: Collection[str] = ()  # holder ids


def _amount(size: float, *, up: bool = False) -> str:
    rounded = math.ceil if up else math.floor
    return (
        f"{rounded(size / (1 << 30) * 10) / 10:g}GB"
        if size > 2 << 30
        else f"{rounded(size / MIB)}MB"
    )


def cap(shortfall: Shortfall, outside: int) -> Iterator[Action]:
    """Raising it, as far as the GPU has room once `outside` more has been released."""
    facts, room = shortfall.facts, shortfall.free + outside
    if shortfall.under_cap <= 0 or not facts["framework"]:
        return
    share, free = format_bytes(facts["cap"]), f"the GPU has {format_bytes(shortfall.free)} free"
    code: CauseCode = "own-limit"
    line, request = facts["uncap"], None
    if facts["cap_is_ours"]:
        most = min(shortfall.reserved + room, shortfall.total)
        is_known = shortfall.is_exact and not facts["fixed_at_start"]
        wanted = 2.5 * (shortfall.reserved + shortfall.further)  # the request may be its first
        amount = _amount(min(most, wanted) if is_known else most)
        line, request = f"%gpumem limit {amount}", button("limit", limit=amount)
        summary = f"your own limit of {share} was reached, and {free}"
    elif facts["fixed_at_start"]:
        code, share = "own-pool", f" of {share}" if facts["cap"] else ""
        summary = f"{facts['framework']} stopped at its own share{share}, and {free}"
    else:
        summary = f"{facts['framework']} has a cap of {share} that gpumem did not set, and {free}"
    action = Action(
        code, shortfall.free, Cost.LIMIT, "cap", summary, remedy=make(line, button=request)
    )
    if facts["fixed_at_start"]:
        advice = "Restart, and run {} first, in place of any line that sets a limit."
        remedy = remedies.after_restart(line, "after a restart")
        action = action._replace(cost=Cost.RESTART, advice=advice, remedy=remedy)
    yield action


def others(shortfall: Shortfall, gpu: Gpu, neighbours: Neighbours) -> Iterator[Action]:
    needed = min(
        shortfall.need + CONTEXT * (not gpu["own"]),
        shortfall.total - (gpu["own"] or 0) + shortfall.call["step"],
    )
    if shortfall.facts["fixed_at_start"]:  # what is free now was not enough for its pool
        needed = max(needed, shortfall.free + shortfall.requested)
    wait = make(f"%gpumem wait {_amount(needed, up=True)}")
    for worker in gpu["workers"]:
        child = f"{worker['name']} (pid {worker['pid']})"
        summary = f"this kernel's child {child} holds {format_bytes(worker['bytes'])}"
        remedy = make(f"%gpumem kill {worker['pid']}", loses="its work")
        yield Action(
            "children",
            worker["bytes"],
            Cost.LOSS,
            "gpu",
            summary,
            "Close its pool, or run {}.",
            remedy,
        )
    uses = [
        (holder, use) for holder in neighbours.holders if (use := holder.devices.get(gpu["uuid"]))
    ]
    for holder, use in uses:
        for action in _neighbour(holder, use, neighbours) if use.bytes else ():
            yield action._replace(remedy=action.remedy or wait, holder=holder.id)
    if size := neighbours.unattributed.get(gpu["uuid"]) or 0:
        suspects = [
            f"{h.name} (pid {h.pids[0]})" for h, use in uses if use.source == "unattributed"
        ]
        where = (
            f"perhaps {remedies.listed(suspects, most=2)}"
            if suspects
            else "such as another container's"
        )
        summary = (
            f"{format_bytes(size)} is held by processes that cannot be seen from here, {where}"
        )
        yield Action("unseen", size, Cost.WAITING, "gpu", summary, _WAIT, wait)
    returned = (gpu["free"] or 0) - shortfall.free - shortfall.facts["released_since"]
    if returned > 4 * TOLERANCE:
        summary = (
            f"something else held {format_bytes(returned)} at that moment, and has let go of it"
        )
        yield Action("others", returned, Cost.NOTHING, "gpu", summary, "", remedies.from_steps([]))


def _neighbour(holder: Holder, use: DeviceUse, neighbours: Neighbours) -> Iterator[Action]:
    """Its cache, its tensors and the rest. An action without a remedy is to wait."""
    size, pid, pool = use.bytes or 0, holder.pids[0], neighbours.pools.get(holder.id)
    seconds = holder.idle_seconds or 0
    idle = f", idle for {format_duration(seconds)}," if seconds >= 60 else ""
    holds = f"{holder.name}{idle} holds {format_bytes(size)}"
    action = Action("others", size, Cost.WAITING, "gpu", holds, _WAIT)
    if holder.stray and (holder.kind == "process" or holder.state == "idle") and not holder.foreign:
        holds = (
            holds
            if holder.kind == "kernel"
            else f"workers left by a dead job hold {format_bytes(size)}"
        )
        remedy = make(
            "%gpumem kill --strays",
            loses="what they had not saved",
            button=button("stop", holder.id),
        )
        yield Action("strays", size, Cost.NEIGHBOUR, "gpu", holds, "", remedy)
        return
    if holder.foreign or holder.kind == "process" or holder.state not in ("idle", "unused"):
        yield action
        return
    in_use, cached = use.allocated or 0, 0 if pool else use.cached or 0
    for verb, part, cost in (("free", cached, Cost.NOTHING), ("park", in_use, Cost.NEIGHBOUR)):
        if part and (verb == "free" or holder.id in neighbours.parkable):
            summary = (
                f"{holds}, of which {format_bytes(part)} is only cached"
                if verb == "free"
                else holds
            )
            advice = "" if verb == "free" else "Park it with {}: its tensors then wait in RAM."
            remedy = make(f"!jupyter gpumem {verb} {pid}", button=button(verb, holder.id))
            yield Action("others", part, cost, "gpu", summary, advice, remedy)
            size -= part
    if pool and use.allocated is not None and (unused := size - CONTEXT - in_use) > in_use:
        summary = f"{holds}, of which {format_bytes(unused)} is {pool}'s unused pool"
        remedy = remedies.after_restart(_GROWTH, "in that notebook, after a restart", holder.id)
        yield Action(
            "others",
            unused,
            Cost.LOSS,
            "gpu",
            summary,
            "Restart that notebook, and run {} there first.",
            remedy,
        )
    elif (
        holder.id not in neighbours.parkable
        and (in_use or size > 2 * CONTEXT)
        and not holder.parked_bytes
    ):
        yield stopping(holder, action._replace(bytes=size))


def stopping(holder: Holder, action: Action) -> Action:
    loses = f"{'all the variables' if holder.kind == 'kernel' else 'the work'} of {holder.name}"
    remedy = make(f"%gpumem kill {holder.pids[0]}", loses=loses, button=button("stop", holder.id))
    return action._replace(cost=Cost.LOSS, advice="To stop it, run {}.", remedy=remedy)


def other_gpu(shortfall: Shortfall, gpu: Gpu) -> Action | None:
    """One that has room for all that the call needs, or else one that is empty."""
    facts, call = shortfall.facts, shortfall.call
    allowed = [
        g for g in visible_devices.parse(facts["started_with"], shortfall.gpus).gpus if g is not gpu
    ]
    asked = facts["asks_for"]
    named = visible_devices.parse({VISIBLE: asked}, shortfall.gpus).gpus if asked else []
    is_late = asked != facts["started_with"].get(VISIBLE) and len(named) != len(shortfall.visible)
    best = max(
        allowed, key=lambda each: (is_late and each in named, each["free"] or 0), default=None
    )
    if best is None:
        return None
    free, used = best["free"] or 0, sum(call["model"].values()) - call["missing"]
    used += sum(entry["bytes"] for entry in facts["entries"] if entry["cost"] == Cost.SLOWER)
    summary = f"GPU {best['index']} has {format_bytes(free)} free"
    ordinal = shortfall.visible.index(best) if best in shortfall.visible else None
    summary += "" if ordinal is None else f"; here it is cuda:{ordinal}"
    if free < used + shortfall.need + CONTEXT or free < shortfall.free + shortfall.reserved:
        advice = "Spread the model over both, as with device_map='auto', or move other work there."
        advice = advice if call["model"] else "Some of the work could go there."
        # Some frameworks put a context on each GPU, though they use only the first.
        is_empty = free + CONTEXT > 0.9 * ((best["total"] or 0) - (best["reserved"] or 0))
        return (
            Action("wrong-gpu", 0, Cost.RESTART, "gpu", summary, advice, make())
            if is_empty
            else None
        )
    summary = f"GPU {gpu['index']} is full, and {summary}" if shortfall.on_gpu > 0 else summary
    if is_late and best in named:
        summary = f"{VISIBLE} was set after CUDA had started, too late to count. {summary}"
    if facts["switch"] and ordinal is not None and not (used or call["shape"]):
        return Action(
            "wrong-gpu",
            free,
            Cost.SLOWER,
            "gpu",
            summary,
            "",
            make(facts["switch"].format(ordinal)),
        )
    remedy = remedies.after_restart(f"%gpumem use {best['index']}", "after a restart")
    return Action(
        "wrong-gpu", free, Cost.RESTART, "gpu", summary, "Restart, and run {} first.", remedy
    )
