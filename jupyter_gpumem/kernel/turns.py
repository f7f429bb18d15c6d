"""Running work on the kernel's main thread, between cells."""

from __future__ import annotations

import collections
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any


def _inside_a_cell() -> bool:
    """Whether the event comes from a cell that another runs, as %%capture and %run do."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "run_ast_nodes":
        frame = frame.f_back
    return frame is not None


class Turns:
    """A queue that any thread can add to. Its jobs must not raise."""

    def __init__(self, shell: Any, after_cell: Callable[[], None]) -> None:
        self.busy = _inside_a_cell()
        self.idle_since = time.time()
        self._shell = shell
        self._after_cell = after_cell
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        self._main = threading.main_thread().ident
        shell.events.register("pre_execute", self._cell_starts)
        shell.events.register("post_execute", self._cell_ends)

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.append(job)
        self._wake()

    def _wake(self) -> None:
        # The kernel's own event loop, which sends no message and so counts as no activity.
        # A terminal has none, and there the job runs before the next cell.
        if loop := getattr(getattr(self._shell, "kernel", None), "io_loop", None):
            loop.add_callback(self._run_jobs)

    def _run_jobs(self) -> None:
        while self._jobs and not self.busy:  # the loop also turns while a cell awaits
            self._jobs.popleft()()

    def _is_our_cell(self) -> bool:
        return threading.get_ident() == self._main and not _inside_a_cell()

    def _cell_starts(self) -> None:
        if self._is_our_cell():
            self._run_jobs()
            self.busy = True

    def _cell_ends(self) -> None:
        if self._is_our_cell():
            self.busy = False
            self.idle_since = time.time()
            self._after_cell()
            # Not at once: the kernel holds the cell's result and error until it has replied.
            if self._jobs:
                self._wake()
