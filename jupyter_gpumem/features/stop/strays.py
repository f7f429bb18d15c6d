"""Which strays the panel's "Stop strays" would stop. Each is checked again when it is stopped."""

from __future__ import annotations

from ...core.messages import Answer, refused
from ...monitor.snapshot import Holder, Snapshot

UNKNOWN = "cannot tell whether there are strays, as the driver is not answering"


def are_known(snapshot: Snapshot) -> bool:
    faults = {problem.code for problem in snapshot.problems} - {"no-driver", "no-gpu"}
    return not (snapshot.stale or (faults and not snapshot.devices))


def for_the_panel(snapshot: Snapshot) -> dict[str, object]:
    """The holders must have their actions."""
    strays = [holder for holder in snapshot.holders if holder.stray and "stop" in holder.actions]
    idle = [stray.id for stray in strays if not _why_left_out(stray)]
    left_out = list(filter(None, map(_why_left_out, strays)))
    obstacle = None
    if not are_known(snapshot):
        obstacle = refused(f"{UNKNOWN.capitalize()}.")
    elif left_out and not idle:
        obstacle = refused("\n".join(left_out))
    elif not idle:
        obstacle = Answer(status="done", message="No strays.")
    return {"idle": idle, "left_out": left_out, "obstacle": obstacle}


def _why_left_out(stray: Holder) -> str | None:
    if stray.state == "busy":
        return f"{stray.name} is still working, and is left out."
    if stray.kind == "kernel" and stray.state != "idle":
        return f"{stray.name} may be running a cell, and is left out."
    return None
