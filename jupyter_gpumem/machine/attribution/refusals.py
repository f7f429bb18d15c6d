"""What may be signalled, and why not."""

from __future__ import annotations

from collections.abc import Sequence

from ..readings import Process
from . import strays
from .groups import Census, Group


def refusal(
    census: Census, group: Group, members: Sequence[Process], *, force: bool = False
) -> str | None:
    """Why these members of a group must not be signalled; None if they may be."""
    for member in members:
        if census.is_foreign(member):
            return f"pid {member.pid} belongs to another user"
    for member in members:
        if reason := census.protected.get(member.pid):
            return f"pid {member.pid} {reason}"
    if census.holders.isdisjoint(member.pid for member in members):
        return f"pid {members[0].pid} cannot be shown to hold GPU memory"
    if group.is_kernel and not group.stray and not force and not _shares_our_server(census, group):
        return (
            f"pid {members[0].pid} belongs to a kernel of another live server or editor, which "
            "may be a colleague's; stop it there, or with `jupyter gpumem kill --force`"
        )
    return None


def _shares_our_server(census: Census, kernel: Group) -> bool:
    if not census.viewer.is_kernel:
        return False
    launcher = strays.live_launcher(kernel.root, census.table)
    ours = launcher is not None and launcher.pid == census.me.launcher
    return ours or any(member.pid == census.viewer.pid for member in kernel.members)
