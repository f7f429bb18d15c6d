"""The `kill` command of the terminal and the magic: show what will end, ask, and end it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..kernel.sizes import format_bytes, known_sum
from ..monitor.monitor import Monitor
from ..monitor.survey import Survey
from ..render.text import pid_list, printable
from .stop import RefusedError, Target, may_be_working, stop, target_of, watch

DONE, FAILED, REFUSED = 0, 1, 3  # argparse exits with 2


def ask() -> bool:
    try:
        return input("End them? [y/N] ").strip().lower() in ("y", "yes")
    except (EOFError, OSError, NotImplementedError):  # there is nobody to ask
        return False


def kill(
    monitor: Monitor,
    *,
    pids: Sequence[int],
    strays: bool,
    yes: bool,
    force: bool,
    say: Callable[[str], None],
    confirm: Callable[[], bool],
) -> int:
    """Return the exit status. A ValueError is a mistake in the arguments."""
    if strays == bool(pids):
        raise ValueError("kill takes either pids or --strays")
    try:
        if strays:
            survey, targets = _strays(monitor, say)
        else:
            survey = monitor.snapshot(thorough=True)
            found = (target_of(survey, pid, force=force) for pid in pids)
            targets = list({target.members[0].pid: target for target in found}.values())
    except RefusedError as error:
        say(f"Refused: {printable(str(error))}. Nothing was ended.")
        return REFUSED
    if not targets:
        left_out = any(holder.stray for holder in survey.holders)
        say("Nothing was ended." if left_out else "There are no strays.")
        return REFUSED if left_out else DONE
    say("\n".join(["This will end:", *(_describe(target, survey) for target in targets)]))
    if not (yes or confirm()):
        say("Not confirmed, so nothing was ended.")
        return REFUSED
    outcome = stop(monitor, targets)
    say(printable(outcome["message"]))
    return DONE if outcome["status"] == "done" else FAILED


def _strays(monitor: Monitor, say: Callable[[str], None]) -> tuple[Survey, list[Target]]:
    survey, targets = watch(monitor), []
    if survey.stale:
        raise RefusedError("the driver is not answering, so no stray can be proven")
    for holder in survey.holders:
        suspected = any(use.source == "unattributed" for use in holder.devices.values())
        if not (holder.stray or suspected):
            continue
        try:
            if not holder.stray:
                raise RefusedError("nothing proves that it is a stray; name its pid to stop it")
            if may_be_working(holder, survey):
                raise RefusedError("it is still working; name its pid to stop it")
            targets.append(target_of(survey, holder.pids[0], whole=True))
        except RefusedError as error:
            say(printable(f"Leaving out {holder.name} ({pid_list(holder.pids)}): {error}."))
    return survey, targets


def _describe(target: Target, survey: Survey) -> str:
    holder, pids = target.holder, sorted(member.pid for member in target.members)
    name, memory, remark = holder.name, format_bytes(holder.bytes), holder.stray or holder.note
    if len(pids) < len(holder.pids):
        figures = [sizes[pid] for sizes in survey.sizes.values() for pid in pids if pid in sizes]
        memory = format_bytes(known_sum(figures))
    if not target.whole:
        name = f"{target.members[0].name}, started by {holder.name}"
    elif holder.kind == "kernel" and not holder.stray:
        remark = "Its variables will be lost, and its server may start a new kernel."
    suspected = [
        device.unattributed or 0
        for device in survey.devices
        if (use := holder.devices.get(device.uuid or "")) and use.source == "unattributed"
    ]
    if suspected:
        memory = f"up to {format_bytes(sum(suspected))}, unattributed"
    lines = [f"  {name}  ({pid_list(pids)})  {memory}", *([f"    {remark}"] if remark else [])]
    return "\n".join(map(printable, lines))
