"""The one state that a kernel's agent, magics and functions share.

`attach`, the attribute on `sys` and the session's public names are contracts between releases.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Callable, Mapping
from typing import TypeVar

from . import compat, frameworks
from .commands import COMMANDS, Result
from .core import cuda, faults
from .core.folder import runtime_folder
from .core.messages import (
    PROTOCOL,
    Counters,
    DeviceKey,
    Facts,
    Leak,
    ReadGpus,
    Shortage,
    Status,
    combined,
)
from .core.shell import CellResult, Shell
from .core.sizes import MIB
from .features.diagnose import failure
from .features.history.leaks import Leaks
from .features.history.record import Record
from .features.limit.settings import Settings
from .features.park.parked import Lot
from .frameworks.base import Framework
from .frameworks.torch import move
from .memory import errors
from .runtime import borrowed
from .runtime.agent import Agent
from .runtime.cells import Cells
from .runtime.context import Context, Shared

T = TypeVar("T")

# On sys, where the server's copy of this package and an installed one both find it.
_SLOT = f"_jupyter_gpumem_session_{PROTOCOL}"


class Session(compat.OldMethods):
    """Arguments and results are plain data, and a ValueError is the user's mistake."""

    def __init__(self) -> None:
        self._shared = Shared(frameworks.create())
        self._agent: Agent | None = None
        self.cells = Cells()
        self._changes = 0
        self._failures = self._shared.get(failure.Failures)
        self._record, self._leaks = self._shared.get(Record), self._shared.get(Leaks)
        lot = self._shared.get(Lot)
        self._record.parked = lambda ordinal: lot.by_gpu()[ordinal] if lot else 0
        self.new_leak: Leak | None = None  # if the cell that has just ended showed one
        self.notices: list[str] = []  # to show under that cell
        self.cells.executed.append(self._after_execution)
        self.cells.before.append(self._before_cell)
        self.cells.failing.append(self._failures.before_traceback)
        self.cells.after.append(self._after_cell)
        for framework in self._shared.frameworks:
            framework.prepare()

    def join(self, shell: Shell, folder: str | None = None) -> str | None:
        """Follow a shell's cells and start the agent. Return its address, if it can have one."""
        if self.cells.shell is None:
            self.cells.follow(shell)
        if self._agent is None and hasattr(socket, "AF_UNIX") and hasattr(os, "register_at_fork"):
            with contextlib.suppress(OSError):  # the snapshot reports a folder that is not usable
                self._agent = Agent(self, runtime_folder(folder))
        return str(self._agent.path) if self._agent else None

    def _before_cell(self, _text: str) -> None:
        self.new_leak, self.notices = None, []
        self._failures.before_cell()
        self._record.begin()

    def _after_execution(self) -> None:
        for framework in self._shared.frameworks:
            self.notices += framework.after_cell()

    def _after_cell(self, result: CellResult | None) -> None:
        context = Context(self._shared, list, self.cells)
        try:
            self.notices += _without_frames(
                "the diagnosis", lambda: self._failures.after_cell(context, result)
            )
            if self._failures.is_current:
                self._record.mark("out of memory")
            if result and result.info.raw_cell.strip():
                self.new_leak = _without_frames("the history", lambda: self._end(context, result))
        finally:
            self._changes += 1

    def _end(self, context: Context, result: CellResult | None) -> Leak | None:
        text = result.info.raw_cell if result and result.success else None
        return self._leaks.after_cell(context, self._record.end(result), text)

    def tick(self) -> None:
        """The agent calls this about once a second."""
        if self.cells.busy:
            with faults.contained("sampling a cell's peak"):
                self._record.sample()

    def run(
        self, name: str, read_gpus: ReadGpus, arguments: Mapping[str, object], waited: bool = False
    ) -> Result:
        work = COMMANDS[name].run if name in COMMANDS else None
        if work is None:
            raise ValueError(f"this kernel's jupyter_gpumem has no {name}")
        context = Context(self._shared, read_gpus, self.cells, waited)
        event, between_cells = COMMANDS[name].event, not self.cells.busy
        if event and between_cells:
            self._record.begin()
        result = _without_frames(name, lambda: work(context, **arguments))
        if event:
            self._record.mark(event)
        if event and between_cells:
            self._end(context, None)
        if COMMANDS[name].changes and COMMANDS[name].permission:
            self._changes += 1
            self._failures.is_current = False
        if self._shared.get(Lot) and self.cells.shell:
            borrowed.add_magic(
                self.cells.shell, lambda n, a: self.run(n, self._shared.read_gpus, a)
            )
        return result

    def read_gpus_with(self, read_gpus: ReadGpus) -> None:
        """Give the kernel a view of the GPUs for the moments at which it has no caller."""
        self._shared.read_gpus = read_gpus

    def status(self) -> Status:
        settings, lot, allocators = self._shared.get(Settings), self._shared.get(Lot), {}
        active: set[Framework] = set()
        for device in cuda.contexts():
            found = frameworks.counters_on(device, self._shared.frameworks)
            allocators[device.key] = {each.title: counters for each, counters in found.items()}
            active.update(found)
        return Status(
            pid=os.getpid(),
            busy=self.cells.busy,
            idle_since=self.cells.idle_since,
            allocators=allocators,
            devices={key: combined(each.values()) for key, each in allocators.items()},
            limit=str(settings.limit) if settings.limit else None,
            limit_problem=(problem := settings.problem()),
            limit_needs_restart=bool(problem) and settings.needs_restart(),
            commands=[name for name, command in COMMANDS.items() if command.run],
            arguments={name: [a.name for a in each.arguments] for name, each in COMMANDS.items()},
            faults=faults.latest(),
            changes=self._changes,
            failure=self._failures.latest,
            failure_is_current=self._failures.is_current,
            parked=lot.bytes,
            can_park=move.is_possible(active),
            progress=lot.progress.text,
            leak=self._leaks.latest,
        )

    @property
    def current_failure(self) -> Facts | None:
        """The facts, if the cell that has just ended ran out of memory."""
        return self._failures.latest if self._failures.is_current else None

    def usage(self) -> dict[DeviceKey, Counters]:
        return self.status()["devices"]

    def shortage(self, error: BaseException) -> Shortage | None:
        """None unless the error says that a GPU ran out of memory."""
        return errors.shortage(error, self._shared.frameworks)

    def pinned_by_traceback(self) -> int:
        facts = self._failures.latest
        return facts["pinned"] if facts and facts["pinned"] >= MIB else 0


def _without_frames(name: str, work: Callable[[], T]) -> T:
    """IPython keeps an error's frames, and those of a search refer to all that it has seen."""
    try:
        return work()
    except BaseException as error:
        if not isinstance(error, (ValueError, KeyboardInterrupt)):
            faults.record(f"running {name}", error)
        error.__context__ = None
        raise error.with_traceback(None) from None


def current(folder: str | None = None) -> tuple[Session, str | None]:
    """This process's session, joined to its shell if it has one, and the agent's address."""
    if not hasattr(sys, _SLOT):
        setattr(sys, _SLOT, Session())
    session: Session = getattr(sys, _SLOT)
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(session, "run"):
        compat.upgrade(session)
        if shell:
            session.cells.follow(shell)
    return session, session.join(shell, folder) if shell else None


def attach(folder: str, limit: str | None, growth: bool | None) -> str | None:
    """The server's entry: start the agent, apply the defaults, and return the agent's address."""
    session, address = current(folder)
    magics = getattr(session.cells.shell, "magics_manager", None)
    if __name__.startswith("jupyter_gpumem.") and hasattr(magics, "lazy_magics"):
        magics.lazy_magics.setdefault("gpumem", "jupyter_gpumem")  # type: ignore[union-attr]
    if growth is not None:
        session.run("growth", list, {"on": growth})
    if limit is not None and session.status()["limit"] is None:  # a start-up file's own stays
        session.run("limit", list, {"limit": limit})
    return address


def lend_environment(python: str, folder: str) -> None:
    """The server's interpreter and the folder with its package, which can read the driver."""
    current()[0].read_gpus_with(functools.partial(borrowed.read_gpus, python, folder))
