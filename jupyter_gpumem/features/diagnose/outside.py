"""The causes outside the kernel's own process: its children, its neighbours and the other GPUs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...core import remedies
from ...core.messages import Button, Cause, Gpu
from ...core.remedies import listed
from ...core.sizes import format_bytes
from ...core.text import format_duration
from ...monitor.snapshot import DeviceUse, Holder
from ..limit import visible_devices
from .inside import GROWTH, cause
from .situation import CONTEXT, SLACK, Situation


class Neighbours(NamedTuple):
    holders: Sequence[Holder] = ()  # without the kernel that failed
    unattributed: Mapping[str | None, int | None] = {}  # by UUID
    pools: Mapping[str, str] = {}  # by holder id: the framework whose pool it has
    parkable: Collection[str] = ()  # holder ids


def causes(situation: Situation, gpu: Gpu, neighbours: Neighbours) -> Iterator[Cause]:
    if workers := gpu["workers"]:
        names = listed([f"{each['name']} (pid {each['pid']})" for each in workers], most=3)
        line = f"%gpumem kill {' '.join(str(each['pid']) for each in workers)}"
        size = sum(each["bytes"] for each in workers)
        summary = f"this kernel's child processes hold {format_bytes(size)}: {names}"
        remedy = remedies.make(line, loses="their work")
        yield cause("children", size, summary, f"Close their pool, or run `{line}`.", remedy)
    uses = [(each, use) for each in neighbours.holders if (use := each.devices.get(gpu["uuid"]))]
    for holder, use in uses:
        if use.bytes:
            yield _neighbour(situation, holder, use, neighbours)
    if size := neighbours.unattributed.get(gpu["uuid"]) or 0:
        suspects = [holder for holder, use in uses if use.source == "unattributed"]
        where = "It may be another container's or user's, or managed memory; look from the host."
        if suspects:
            names = listed([f"{each.name} (pid {each.pids[0]})" for each in suspects], most=2)
            where = f"It may be held by {names}; if that is finished, `%gpumem kill` its pid."
        summary = f"{format_bytes(size)} is held by processes that cannot be seen from here"
        yield cause("unseen", size, summary, where, remedies.make())
    returned = (gpu["free"] or 0) - (situation.free or 0) - situation.facts["released_since"]
    if returned > 4 * SLACK:
        summary = (
            f"something else held {format_bytes(returned)} at that moment, and has let go of it"
        )
        yield cause("others", returned, summary, "Retry.", remedies.from_steps([]))


def _neighbour(
    situation: Situation, holder: Holder, use: DeviceUse, neighbours: Neighbours
) -> Cause:
    size, pool = use.bytes or 0, neighbours.pools.get(holder.id)
    seconds = holder.idle_seconds or 0
    idle = f", idle for {format_duration(seconds)}," if seconds >= 60 else ""
    holds = f"{holder.name}{idle} holds {format_bytes(size)}"
    # Its cap was sized to what was free at its start.
    then = (
        " Then restart this kernel."
        if situation.facts["fixed_at_start"] and not situation.facts["cap"]
        else ""
    )
    if holder.foreign:
        return cause(
            "others", size, f"{holds}, and only its owner can stop it", "", remedies.make()
        )
    stop = Button(command="stop", holder=holder.id, body={})
    if holder.stray and (holder.kind == "process" or holder.state == "idle"):
        holds = (
            holds
            if holder.kind == "kernel"
            else f"workers left by a dead job hold {format_bytes(size)}"
        )
        remedy = remedies.make(
            "%gpumem kill --strays", loses="what they had not saved", button=stop
        )
        return cause("strays", size, holds, f"Run {remedies.quoted(remedy)}.{then}", remedy)
    unused = size - CONTEXT - (use.allocated or 0) if pool else use.cached or 0
    if use.allocated is not None and unused >= max(
        situation.gpu_lacked + SLACK, size / 2 if situation.is_mid_step else 0
    ):
        if pool:
            summary = f"{holds}, of which {format_bytes(unused)} is {pool}'s unused pool"
            advice = f"Restart that notebook, and run `{GROWTH}` there first.{then}"
            remedy = remedies.after_restart(GROWTH, "in that notebook, after a restart", holder.id)
        else:
            summary = f"{holds}, of which {format_bytes(unused)} is only cached"
            line = f"!jupyter gpumem free {holder.pids[0]}"
            advice = f"Run `{line}`, which loses nothing.{then}"
            remedy = remedies.make(line, button=Button(command="free", holder=holder.id, body={}))
        return cause("others", size, summary, advice, remedy)
    tensors = (use.allocated or 0) + (use.cached or 0)
    if holder.id in neighbours.parkable and tensors >= max(situation.gpu_lacked, size / 2):
        line = f"!jupyter gpumem park {holder.pids[0]}"
        advice = f"Park it with `{line}`: its tensors then wait in RAM, and nothing is lost."
        remedy = remedies.make(line, button=Button(command="park", holder=holder.id, body={}))
        return cause("others", size, holds, advice + then, remedy)
    line, is_kernel = f"%gpumem kill {holder.pids[0]}", holder.kind == "kernel"
    look = (
        "See what it can spare with `%gpumem why` there, or stop it"
        if is_kernel
        else "Wait for it, or stop it"
    )
    loses = f"all the variables of {holder.name}" if is_kernel else f"the work of {holder.name}"
    return cause(
        "strays" if holder.stray else "others",
        size,
        holds,
        f"{look} with `{line}`.{then}",
        remedies.make(line, loses=loses, button=stop),
    )


def wrong_gpu(situation: Situation, gpu: Gpu) -> Cause | None:
    """Another GPU that the kernel may use has the room for all that it holds, and much more."""
    facts, own = situation.facts, max(gpu["own"] or 0, situation.reserved + CONTEXT)
    allowed = visible_devices.parse(facts["started_with"], situation.gpus).gpus
    needed = own + max(situation.requested, (situation.free or 0) + own / 4)
    roomy = [each for each in allowed if each is not gpu and (each["free"] or 0) >= needed]
    asked = facts["asks_for"]
    named = (
        visible_devices.parse({visible_devices.VISIBLE: asked}, situation.gpus).gpus
        if asked
        else []
    )
    late = asked != facts["started_with"].get(visible_devices.VISIBLE) and len(named) != len(
        situation.visible
    )
    best = max(roomy, key=lambda each: (late and each in named, each["free"] or 0), default=None)
    if best is None:
        return None
    line = f"%gpumem use {best['index']}"
    message = (
        f"GPU {gpu['index']} is full, and GPU {best['index']} has {format_bytes(best['free'])} free"
    )
    if late and best in named:
        message = (
            f"{visible_devices.VISIBLE} was set after CUDA had started, too late to count. "
            f"{message}"
        )
    if best in situation.visible:
        message += f"; here it is cuda:{situation.visible.index(best)}"
    advice, remedy = (
        f"Restart, and run `{line}` first.",
        remedies.after_restart(line, "after a restart"),
    )
    return cause("wrong-gpu", best["free"] or 0, message, advice, remedy)
