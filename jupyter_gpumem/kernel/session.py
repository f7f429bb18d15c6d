"""The one state that a kernel's agent, magics and functions share."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

from . import cuda, frameworks
from .agent import Agent
from .cells import Turns
from .folder import runtime_folder
from .inspection import free, oom, retained, why
from .limits.selection import Choice
from .limits.settings import Settings
from .protocol import PROTOCOL, Explanation, Look, Release, Setting, Shortage, Status, Usage

# On sys, where the server's copy of this package and an installed one both find it.
_SLOT = f"_jupyter_gpumem_session_{PROTOCOL}"


class Session:
    """Arguments and results are plain data, and a ValueError is the user's mistake."""

    def __init__(self) -> None:
        self._frameworks = frameworks.create()
        self._settings = Settings(self._frameworks)
        self._choice = Choice()
        self._agent: Agent | None = None
        self._shell: Any = None
        self.turns: Turns

    def join(self, shell: Any, folder: str | None = None) -> str | None:
        """Follow a shell's cells and start the agent. Return its address, if it can have one."""
        if self._shell is None:
            self.turns = Turns(shell, self._after_cell)
            self._shell = shell
        if self._agent is None and hasattr(socket, "AF_UNIX") and hasattr(os, "register_at_fork"):
            with contextlib.suppress(OSError):  # the snapshot reports a folder that is not usable
                self._agent = Agent(self, runtime_folder(folder))
        return str(self._agent.path) if self._agent else None

    def _after_cell(self) -> None:
        for framework in self._frameworks:
            with contextlib.suppress(Exception):  # IPython would print it under every cell
                framework.after_cell()

    def usage(self) -> dict[str, Usage]:
        return {
            device.uuid: frameworks.combined(
                list(frameworks.usage_on(device, self._frameworks).values())
            )
            for device in cuda.contexts()
        }

    def status(self) -> Status:
        limit = self._settings.limit
        return Status(
            pid=os.getpid(),
            busy=self._shell is None or self.turns.busy,
            idle_since=self.turns.idle_since if self._shell else 0.0,
            devices=self.usage(),
            limit=str(limit) if limit else None,
            limit_problem=self._settings.problem(),
        )

    def limit(self, look: Look, value: object = None) -> Setting:
        gpus = look()
        if value is not None:
            self._settings.set_limit(value, gpus)
        return self._settings.describe_limit(gpus)

    def growth(self, value: bool | None = None) -> Setting:
        if value is not None:
            self._settings.set_growth(value)
        return self._settings.describe_growth()

    def use(self, look: Look, wanted: str | None = None) -> Setting:
        return self._choice.use(wanted, look())

    def why(self, look: Look) -> Explanation:
        return why.explain(self._needed_shell(), self._frameworks, look())

    def free(
        self,
        look: Look,
        names: Sequence[str] = (),
        *,
        everything: bool = False,
        spare_last_cell: bool = False,
    ) -> Release:
        shell = self._needed_shell()
        spared = retained.left_by_last_cell(shell) if spare_last_cell else set()
        return free.free(shell, self._frameworks, look, names, everything=everything, spared=spared)

    def trim(self, look: Look) -> Release:
        return free.trim(self._frameworks, look)

    def shortage(self, error: BaseException) -> Shortage | None:
        """None unless the error is a GPU's running out of memory."""
        return oom.shortage(error, self._frameworks)

    def pinned_by_traceback(self) -> int:
        return free.pinned_by_traceback(self._needed_shell(), self._frameworks)

    def _needed_shell(self) -> Any:
        if self._shell is None:
            raise RuntimeError("this needs IPython or a notebook, whose variables it searches")
        return self._shell


def current(folder: str | None = None) -> tuple[Session, str | None]:
    """This process's session, joined to its shell if it has one, and the agent's address."""
    if not hasattr(sys, _SLOT):
        setattr(sys, _SLOT, Session())
    session: Session = getattr(sys, _SLOT)
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return session, session.join(shell, folder) if shell else None


def attach(folder: str, limit: str | None, growth: bool | None) -> str | None:
    """The server's entry: start the agent, apply the defaults, and return the agent's address."""
    session, address = current(folder)
    if growth is not None:
        session.growth(growth)
    if limit is not None and session.status()["limit"] is None:  # a start-up file's own stays
        session.limit(list, limit)
    return address
