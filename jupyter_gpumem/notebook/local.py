"""This process's own session and monitor."""

from __future__ import annotations

import os

from ..kernel import session as sessions
from ..kernel.protocol import Gpu
from ..machine.readings import Viewer
from ..monitor.agents import as_report
from ..monitor.monitor import Monitor, gpus_for

_monitor: Monitor | None = None


def session() -> sessions.Session:
    return sessions.current()[0]


def monitor() -> Monitor:
    global _monitor
    if _monitor is None or _monitor.viewer.pid != os.getpid():  # a fork has none of its threads
        own = session()
        viewer = Viewer(os.getpid(), is_kernel=True)
        _monitor = Monitor(viewer, own_report=lambda: as_report(own.status()))
    return _monitor


def look(*, thorough: bool = False) -> list[Gpu]:
    return gpus_for(monitor().snapshot(thorough=thorough), os.getpid())
