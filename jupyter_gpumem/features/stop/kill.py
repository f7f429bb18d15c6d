"""The `kill` command of the terminal and the magic: show what will end, ask, and end it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ...core.sizes import format_bytes, known_sum
from ...core.terminal import DONE, FAILED, REFUSED
from ...core.text import pid_list, printable
from ...machine.processes import signals
from ...monitor.local import Local
from ...monitor.monitor import Monitor
from ...monitor.snapshot import Holder
from ...monitor.survey import Survey
from .stopping import RefusedError, Target, bulk_refusal, stop, target_of, watch
from .strays import UNKNOWN, are_known


def magic(local: Local, *, pids: Sequence[int], yes: bool, **options: bool) -> None:
    if any(pid < 0 for pid in pids):
        raise ValueError("kill takes pids, and no signal")
    if yes and pids:
        raise ValueError(
            "--yes goes only with --strays: when this cell is run again, "
            "the pid may be someone else's"
        )
    kill(local.monitor(), pids=pids, yes=yes, say=print, confirm=_ask, **options)


def terminal(monitor: Monitor, **options: Any) -> int:
    say = functools.partial(print, flush=True)

    def confirm() -> bool:
        if sys.stdin and sys.stdin.isatty():
            return _ask()
        say("There is no terminal to ask in; pass --yes to go ahead.")
        return False

    return kill(monitor, say=say, confirm=confirm, **options)


def _ask() -> bool:
    try:
        return input("End them? [y/N] ").strip().lower() in ("y", "yes")
    except (EOFError, OSError, NotImplementedError):  # there is nobody to ask
        return False
    except KeyboardInterrupt:
        print()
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
        if not targets:
            left_out = any(holder.stray for holder in survey.holders)
            say("Nothing was ended." if left_out else "There are no strays.")
            return REFUSED if left_out else DONE
        say("\n".join(["This will end:", *(_describe(target, survey) for target in targets)]))
        if not (yes or confirm()):
            say("Not confirmed, so nothing was ended.")
            return REFUSED
        # The question may have waited for hours.
        survey = watch(monitor) if strays and not yes else monitor.snapshot(thorough=True)
        targets = [now for each in targets if (now := _recheck(each, survey, strays, force, say))]
        if not targets:
            say("Nothing was ended.")
            return REFUSED
    except RefusedError as error:
        say(f"Refused: {printable(str(error))}. Nothing was ended.")
        return REFUSED
    outcome = stop(monitor, survey, targets)
    say(printable(outcome["message"]))
    return DONE if outcome["status"] == "done" else FAILED


def _strays(monitor: Monitor, say: Callable[[str], None]) -> tuple[Survey, list[Target]]:
    survey, targets = watch(monitor), []
    if not are_known(survey):
        raise RefusedError(UNKNOWN)
    for holder in survey.holders:
        if holder.stray or any(use.source == "unattributed" for use in holder.devices.values()):
            try:
                targets.append(_bulk_target(holder, survey))
            except RefusedError as error:
                say(_leaving_out(holder, error))
    return survey, targets


def _bulk_target(holder: Holder, survey: Survey) -> Target:
    if reason := bulk_refusal(holder, survey):
        raise RefusedError(f"{reason}; name its pid to stop it")
    return target_of(survey, holder.pids[0], whole=True)


def _leaving_out(holder: Holder, error: RefusedError) -> str:
    return printable(f"Leaving out {holder.name} ({pid_list(holder.pids)}): {error}.")


def _recheck(
    target: Target, survey: Survey, bulk: bool, force: bool, say: Callable[[str], None]
) -> Target | None:
    """A confirmed target with today's workers. For a pid that was named, a refusal stops all."""
    living = [each.pid for each in target.members if signals.is_alive(each)]
    if not living:  # `stop` reports it as gone
        return target
    try:
        now = target_of(survey, living[0], whole=target.whole, force=force)
        if bulk:
            _bulk_target(now.holder, survey)
        if bulk and not {each.pid for each in now.members} <= set(living):
            raise RefusedError("its processes have changed since you confirmed")
        status = survey.status_of(now.holder) if target.whole else None
        if status and status["busy"] and target.holder.state != "busy":
            raise RefusedError(f"{now.holder.name} has begun a cell since you were asked")
    except RefusedError as error:
        if not bulk:
            raise
        say(_leaving_out(target.holder, error))
        return None
    is_the_same = now.holder.id == target.holder.id and now.members[0].pid == target.members[0].pid
    return now if is_the_same else target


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
    if target.whole and holder.state == "busy":
        remark = f"{remark or ''} It is busy.".lstrip()
    suspected = [
        device.unattributed or 0
        for device in survey.devices
        if (use := holder.devices.get(device.uuid or "")) and use.source == "unattributed"
    ]
    if suspected:
        memory = f"up to {format_bytes(sum(suspected))}, unattributed"
    lines = [f"  {name}  ({pid_list(pids)})  {memory}", *([f"    {remark}"] if remark else [])]
    return "\n".join(map(printable, lines))
