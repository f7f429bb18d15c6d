"""What may be signalled, and why not."""

from __future__ import annotations

from collections.abc import Sequence

from ..readings import Process
from . import strays
from .groups import Group, Grouping


def refusal(
    grouping: Grouping, group: Group, members: Sequence[Process], *, force: bool = False
) -> str | None:
    """Why these members of a group must not be signalled; None if they may be."""
    for member in members:
        if grouping.is_foreign(member):
            return f"pid {member.pid} belongs to another user"
    for member in members:
        if reason := grouping.protected.get(member.pid):
            return f"pid {member.pid} {reason}"
    if grouping.holders.isdisjoint(member.pid for member in members):
        return f"pid {members[0].pid} cannot be shown to hold GPU memory"
    if (
        group.is_kernel
        and not group.stray
        and not force
        and not _shares_our_server(grouping, group)
    ):
        return (
            f"pid {members[0].pid} belongs to a kernel of another live server or editor, which "
            "may be a colleague's; stop it there, or with `jupyter gpumem kill --force`"
        )
    return None


def _shares_our_server(grouping: Grouping, kernel: Group) -> bool:
    if not grouping.viewer.is_kernel:
        return False
    launcher = strays.live_launcher(kernel.root, grouping.table)
    ours = launcher is not None and launcher.pid == grouping.me.launcher
    return ours or any(member.pid == grouping.viewer.pid for member in kernel.members)
