"""Ending processes whose identity is proven. No other module sends a signal."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from ..readings import Process
from . import system

GRACE_SECONDS = 3.0


class Ending(NamedTuple):
    gone: list[int]  # those that had ended already, and were sent nothing
    killed: list[int]  # those that ignored the request to end
    survivors: list[int]


def is_alive(process: Process) -> bool:
    """Whether the process that now has this pid is the same one."""
    found = system.stat(process.pid)
    return found is not None and found.start == process.start


class _Target:
    """A handle that stays bound to one process, whatever becomes of its pid."""

    def __init__(self, process: Process, resources: contextlib.ExitStack) -> None:
        self.pid = process.pid
        self._process = process
        self._pidfd: int | None = None
        if sys.platform == "linux":
            with contextlib.suppress(AttributeError, OSError):  # gone, or before Linux 5.3
                self._pidfd = os.pidfd_open(process.pid)
                resources.callback(os.close, self._pidfd)
        # Only now, with the pidfd open, does a matching start time prove whose it is.
        self._proven = process.pid > 1 and is_alive(self._process)

    def alive(self) -> bool:
        if self._pidfd is None or not self._proven:
            return is_alive(self._process)
        exited = select.poll()
        exited.register(self._pidfd, select.POLLIN)
        return not exited.poll(0)

    def send(self, *, kill: bool) -> None:
        if not self._proven:
            return
        with contextlib.suppress(OSError, psutil.Error):  # it has ended, or will be a survivor
            if sys.platform == "linux" and self._pidfd is not None:
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL if kill else signal.SIGTERM)
                return
            process = psutil.Process(self.pid)
            if is_alive(self._process):
                (process.kill if kill else process.terminate)()


def _outlasting(targets: list[_Target], *, kill: bool) -> list[_Target]:
    for target in targets:
        target.send(kill=kill)
    deadline = time.monotonic() + GRACE_SECONDS
    while (targets := [each for each in targets if each.alive()]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return targets


def end(processes: Sequence[Process]) -> Ending:
    """Send SIGTERM, and after a grace period SIGKILL."""
    with contextlib.ExitStack() as resources:
        targets = [_Target(each, resources) for each in processes]
        gone = [each.pid for each in targets if not each.alive()]
        stubborn = _outlasting(targets, kill=False)
        survivors = _outlasting(stubborn, kill=True)
        killed = [each.pid for each in stubborn if each not in survivors]
        return Ending(gone, killed, [each.pid for each in survivors])
