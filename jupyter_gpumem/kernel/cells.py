"""Running work on the kernel's main thread, between cells."""

from __future__ import annotations

import collections
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any


def _called_from(*functions: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in functions:
        frame = frame.f_back
    return frame is not None


def _is_a_whole_cell() -> bool:
    """IPython's events also come for a cell that another runs, and for a widget's message."""
    return not _called_from("run_ast_nodes", "handle_msg")


class Turns:
    """A queue that any thread can add to. Its jobs must not raise."""

    def __init__(self, shell: Any, after_cell: Callable[[], None]) -> None:
        self.idle_since = time.time()
        self.ended = 0  # cells
        self._shell = shell
        self._after_cell = after_cell
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        # The threads that are in a cell: a subshell runs its cells beside the main thread's.
        self._running = {threading.get_ident()} if _called_from("run_ast_nodes") else set()
        shell.events.register("pre_execute", self._cell_starts)
        shell.events.register("post_execute", self._cell_ends)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.append(job)
        self._wake()

    def _wake(self) -> None:
        # The kernel's own event loop, which sends no message and so counts as no activity.
        # A terminal has none, and there the job runs before the next cell.
        if loop := getattr(getattr(self._shell, "kernel", None), "io_loop", None):
            loop.add_callback(self._run_jobs)

    def _run_jobs(self) -> None:
        if threading.current_thread() is threading.main_thread():
            while self._jobs and not self.busy:  # the loop also turns while a cell awaits
                self._jobs.popleft()()

    def _cell_starts(self) -> None:
        if _is_a_whole_cell():
            self._run_jobs()
            self._running.add(threading.get_ident())

    def _cell_ends(self) -> None:
        if _is_a_whole_cell():
            self.ended += 1
            self.idle_since = time.time()
            self._running.discard(threading.get_ident())
            self._after_cell()
            # Not at once: the kernel holds the cell's result and error until it has replied.
            if self._jobs:
                self._wake()
