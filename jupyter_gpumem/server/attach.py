"""Following each kernel's lives, so that the agent is in before any client's first cell.

Jupyter Server announces a start only afterwards, when a client may already be running cells.
So the managers' start and restart methods are wrapped, and return once the agent has answered.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import logging
import os
from dataclasses import dataclass
from typing import Any

from jupyter_core.utils import ensure_async

from ..kernel.folder import runtime_folder, socket_path
from .bootstrap import Defaults, local_pid, start_agent

_HOLD_SECONDS = 20.0  # how long a start is held up, after which the request stays first in line
_LAUNCH_SECONDS = 2.0  # a pending kernel that takes longer to get a process is not a local one
_SETTLE_SECONDS = 0.5

STARTING = "the kernel is still starting"
ENDED = "the kernel has ended"
REMOTE = "the kernel runs on another machine"
_NO_SOCKET = "the kernel has no Unix socket that the server can reach"


@dataclass
class Attachment:
    """One life of one kernel."""

    pid: int | None
    launches: int
    problem: str | None = STARTING  # why the agent was not started and the defaults not applied
    address: str | None = None
    task: asyncio.Task[None] | None = None


class Attacher:
    def __init__(
        self, kernel_manager: Any, defaults: Defaults, log: logging.Logger, *, enabled: bool
    ) -> None:
        self._kernels = kernel_manager
        self._defaults = defaults
        self._log = log
        self._enabled = enabled
        self._attachments: dict[str, Attachment] = {}
        start = kernel_manager.start_kernel

        @functools.wraps(start)
        async def start_kernel(*args: Any, **kwargs: Any) -> str:
            kernel_id: str = await ensure_async(start(*args, **kwargs))
            await self._hold(kernel_id)
            return kernel_id

        kernel_manager.start_kernel = start_kernel

    def _follow_restarts(self, kernel_id: str, manager: Any) -> None:
        """Both a user's restart and the one after a crash go through the kernel's own manager."""
        restart = manager.restart_kernel

        @functools.wraps(restart)
        async def restart_kernel(*args: Any, **kwargs: Any) -> None:
            await restart(*args, **kwargs)
            if (known := self._attachments.get(kernel_id)) and known.problem == REMOTE:
                known.launches += 1  # it has no pid to tell its lives apart
            await self._hold(kernel_id)

        if inspect.iscoroutinefunction(restart):
            manager.restart_kernel = restart_kernel

    async def _hold(self, kernel_id: str) -> None:
        """Keep the caller, and so its client, waiting until the agent is in."""
        with contextlib.suppress(Exception):  # whatever goes wrong here, the kernel starts
            manager = self._kernels.get_kernel(kernel_id)
            if self._enabled and not manager.ready.done():
                await asyncio.wait([asyncio.wrap_future(manager.ready)], timeout=_LAUNCH_SECONDS)
            attachment = self.of(kernel_id)
            if attachment.task and attachment.problem == STARTING:
                await asyncio.wait([attachment.task], timeout=_HOLD_SECONDS)
                await _settle(manager)

    def catch_up(self) -> None:
        """Forget the kernels that are gone, and attach to any that came by another way."""
        ids = set(self._kernels.list_kernel_ids())
        self._attachments = {id_: each for id_, each in self._attachments.items() if id_ in ids}
        for kernel_id in ids:
            self.of(kernel_id)

    def of(self, kernel_id: str) -> Attachment:
        """The kernel's attachment, which is begun if the kernel has a new process."""
        manager = self._kernels.get_kernel(kernel_id)
        pid, attachment = local_pid(manager), self._attachments.get(kernel_id)
        if attachment is None:
            self._follow_restarts(kernel_id, manager)
            attachment = self._begin(kernel_id, manager, pid, launches=0)
        elif pid and pid != attachment.pid:
            attachment = self._begin(kernel_id, manager, pid, launches=attachment.launches + 1)
        if attachment.pid is None and getattr(manager, "has_kernel", True):
            attachment.problem = REMOTE
        return attachment

    def _begin(self, kernel_id: str, manager: Any, pid: int | None, *, launches: int) -> Attachment:
        attachment = self._attachments[kernel_id] = Attachment(pid, launches)
        if pid is None:
            return attachment
        if not manager.kernel_spec.language.lower().startswith("python"):
            attachment.problem = "this is not a Python kernel"
        elif not self._enabled:
            attachment.problem = (
                "this server does not attach to kernels: run %load_ext jupyter_gpumem"
            )
        else:
            attachment.task = asyncio.create_task(self._attach(kernel_id, manager, pid, attachment))
        return attachment

    async def _attach(self, kernel_id: str, manager: Any, pid: int, attachment: Attachment) -> None:
        late = asyncio.get_running_loop().call_later(
            _HOLD_SECONDS, setattr, attachment, "problem", "the kernel has not answered yet"
        )
        try:
            attachment.address = await start_agent(manager, pid, self._defaults)
            attachment.problem = None
        except ProcessLookupError:
            attachment.problem = ENDED
        except Exception as error:
            attachment.problem = f"the agent could not start: {error}"
            self._log.warning("Kernel %s: %s", kernel_id, attachment.problem)
        finally:
            late.cancel()

    def address(self, kernel_id: str, pids: tuple[int, ...]) -> str | None:
        """Where the kernel's agent listens, whether we started it or %load_ext did."""
        if not pids:
            return None
        if address := self.of(kernel_id).address:
            return address if os.path.exists(address) else None
        with contextlib.suppress(OSError):
            folder = runtime_folder()
            return next((str(p) for pid in pids if (p := socket_path(folder, pid)).exists()), None)
        return None

    def why_no_agent(self, kernel_id: str, pids: tuple[int, ...]) -> str:
        return self.of(kernel_id).problem or (_NO_SOCKET if pids else ENDED)


async def _settle(manager: Any) -> None:
    """A kernel replies before it says that it is idle. Let no client find it busy because of us."""
    for _ in range(int(_SETTLE_SECONDS / 0.01)):
        await asyncio.sleep(0.01)
        if getattr(manager, "execution_state", None) != "busy":
            return
