"""What may be signalled, and why not."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from ..readings import Process
from . import launchers
from .groups import DISPLAY_SERVERS, Group, Grouping

_JUPYTER_SERVERS = re.compile(
    r"(.* )?(jupyter-(lab|labhub|notebook|server)|jupyterhub(-singleuser)?"
    r"|-m (jupyterlab|notebook|jupyter_server))"
)


def refusal(
    grouping: Grouping, group: Group, members: Sequence[Process], *, force: bool = False
) -> str | None:
    """Why these members of a group must not be signalled; None if they may be."""
    for member in members:
        if grouping.is_foreign(member):
            return f"pid {member.pid} belongs to another user"
    for member in members:
        if reason := protected(grouping).get(member.pid):
            return f"pid {member.pid} {reason}"
    if grouping.holders.isdisjoint(member.pid for member in members):
        return f"pid {members[0].pid} cannot be shown to hold GPU memory"
    launcher = launchers.live_launcher(group.root, grouping.table) if group.is_kernel else None
    if launcher and not force and not _shares_our_server(grouping, group, launcher):
        return (
            f"pid {members[0].pid} belongs to a kernel of another live server or editor, which "
            "may be a colleague's; stop it there, or with `jupyter gpumem kill --force`"
        )
    return None


def _shares_our_server(grouping: Grouping, kernel: Group, launcher: Process) -> bool:
    viewer = grouping.viewer
    ours = launcher.pid == grouping.me.launcher
    return viewer.is_kernel and (ours or any(each.pid == viewer.pid for each in kernel.members))


@functools.lru_cache(maxsize=1)
def protected(grouping: Grouping) -> dict[int, str]:
    """The pids that are never signalled, each with the reason."""
    table, viewer, listed = grouping.table, grouping.viewer, grouping.listed
    kernels = [group for group in grouping.groups if group.is_kernel]
    reasons = {1: "is the first process; ending it would end the container or the machine"}
    servers = {
        each.pid for each in table.processes.values() if _JUPYTER_SERVERS.fullmatch(each.name)
    }
    servers.update(
        launcher.pid for each in kernels if (launcher := launchers.live_launcher(each.root, table))
    )
    for pid in servers:
        for ancestor in table.ancestry(pid):
            reasons[ancestor.pid] = "is a Jupyter server or editor, or started one"
    caller = "calling kernel" if viewer.is_kernel else "server" if viewer.is_server else "command"
    for ancestor in table.ancestry(viewer.pid):
        reasons.setdefault(ancestor.pid, f"started the {caller}")
    reasons[viewer.pid] = f"is the {caller} itself"
    for process in table.processes.values():
        if DISPLAY_SERVERS.fullmatch(process.program):
            reasons[process.pid] = "is a display server; ending it would end a desktop session"
        elif process.program.startswith("nvidia-cuda-mps"):
            reasons[process.pid] = "is the MPS server, which other jobs depend on"
        elif process.pid in listed.mps:
            reasons[process.pid] = (
                f"{'is' if listed.trusted else 'may be'} an MPS client, and a signal could "
                "corrupt the others; use terminate_client in nvidia-cuda-mps-control"
            )
    return reasons
