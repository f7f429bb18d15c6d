"""`jupyter gpumem wait` and `jupyter gpumem run`, which hold a job back and start it."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Sequence

from ... import frameworks
from ...core.sizes import parse_duration, parse_size
from ...core.terminal import DONE
from ...monitor.monitor import Monitor
from ..limit.selection import Selection
from ..limit.settings import Settings
from . import waiting

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as in a shell
_QUIET_SECONDS = 10.0


def _teller() -> Callable[[str], None]:
    """A line for each change, and not so many that they fill a log."""
    last, due = "", 0.0

    def tell(text: str) -> None:
        nonlocal last, due
        if text != last and time.monotonic() >= due:
            last, due = text, time.monotonic() + _QUIET_SECONDS
            print(text, file=sys.stderr, flush=True)

    return tell


def wait(monitor: Monitor, *, size: str, timeout: str | None) -> int:
    needed, seconds = parse_size(size), parse_duration(timeout)
    gpus = Selection([]).candidates(monitor.snapshot().gpus_for(os.getpid()))
    shell = os.getppid()  # the job is its next command
    print(waiting.wait(monitor, needed, gpus, timeout=seconds, say=_teller(), for_pid=shell))
    return DONE


def run(
    monitor: Monitor,
    *,
    limit: str | None,
    use: str | None,
    wait: str | None,
    timeout: str | None,
    program: Sequence[str],
) -> int:
    """This process becomes the program, so signals and the exit status are the program's own."""
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise ValueError("run needs a command, as in: run --limit 8GB -- python train.py")
    if timeout and not wait:
        raise ValueError("--timeout goes with --wait")
    selection, gpus = Selection([]), monitor.snapshot().gpus_for(os.getpid())
    is_named = use is not None and use.lower() != "auto"
    if is_named or (use and not wait):
        selection.use(use, gpus)
    if limit is not None:
        Settings(frameworks.create()).set_limit(limit, gpus, children=True)
    if wait is not None:
        needed, seconds = parse_size(wait), parse_duration(timeout)
        allowed = selection.candidates(gpus)
        room = waiting.wait(
            monitor, needed, allowed, timeout=seconds, say=_teller(), on_all=is_named
        )
        if not is_named:
            selection.use(room.uuid, gpus)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(program[0], list(program))
    except OSError as error:
        print(f"jupyter gpumem: {program[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
