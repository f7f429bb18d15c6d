"""Starting the agent in each Python kernel, before any client's first cell.

It takes one silent request on the shell channel. The control channel or a subshell would reach
a busy kernel too, but then the server takes that kernel for idle, and may cull it.
"""

from __future__ import annotations

import ast
import asyncio
import contextlib
import functools
import inspect
import logging
import queue
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_core.utils import ensure_async

from .. import kernel
from ..kernel.folder import runtime_folder, socket_path

_HOLD_SECONDS = 20.0  # how long a start is held up, after which the request stays first in line

_BOOTSTRAP = """
import importlib, importlib.util, sys
try:
    session = importlib.import_module("jupyter_gpumem.kernel.session")
except ImportError:
    spec = importlib.util.spec_from_file_location("_jupyter_gpumem_kernel", source)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    session = importlib.import_module(spec.name + ".session")
address = session.attach(*arguments)
"""


class Defaults(NamedTuple):
    limit: str | None
    growth: bool | None


@dataclass
class Attachment:
    """One life of one kernel."""

    pid: int | None
    launches: int
    address: str | None = None
    problem: str | None = "the kernel is still starting"
    task: asyncio.Task[None] | None = None


def local_pid(manager: Any) -> int | None:
    """A provisioner for another machine has no process here, whatever pid it may know."""
    process = getattr(getattr(manager, "provisioner", None), "process", None)
    pid = getattr(process, "pid", None)
    return pid if isinstance(pid, int) else None


class Attacher:
    def __init__(
        self, kernel_manager: Any, defaults: Defaults, log: logging.Logger, *, enabled: bool
    ) -> None:
        self.defaults = defaults
        self._kernels = kernel_manager
        self._log = log
        self._enabled = enabled
        self._attachments: dict[str, Attachment] = {}
        # Jupyter Server announces a start only afterwards, when a client may already be running.
        start = kernel_manager.start_kernel

        @functools.wraps(start)
        async def start_kernel(*args: Any, **kwargs: Any) -> str:
            kernel_id: str = await ensure_async(start(*args, **kwargs))
            if kernel_id in kernel_manager and kernel_id not in self._followed:
                self._follow_restarts(kernel_id)
                await self._hold(kernel_id)
            return kernel_id

        self._followed: set[str] = set()
        kernel_manager.start_kernel = start_kernel

    def _follow_restarts(self, kernel_id: str) -> None:
        """Both a user's restart and the one after a crash go through the kernel's own manager."""
        self._followed.add(kernel_id)
        manager = self._kernels.get_kernel(kernel_id)
        restart = manager.restart_kernel

        @functools.wraps(restart)
        async def restart_kernel(*args: Any, **kwargs: Any) -> None:
            await restart(*args, **kwargs)
            await self._hold(kernel_id, restarted=True)

        if inspect.iscoroutinefunction(restart):
            manager.restart_kernel = restart_kernel

    async def _hold(self, kernel_id: str, *, restarted: bool = False) -> None:
        """Keep the caller, and so its client, waiting until the agent is in."""
        with contextlib.suppress(Exception):  # whatever goes wrong here, the kernel starts
            ready = self._kernels.get_kernel(kernel_id).ready
            await asyncio.wait([asyncio.wrap_future(ready)], timeout=_HOLD_SECONDS)
            if task := self.of(kernel_id, restarted=restarted).task:
                await asyncio.wait([task], timeout=_HOLD_SECONDS)

    def catch_up(self) -> None:
        """Forget the kernels that are gone, and attach to any that came by another way."""
        ids = set(self._kernels.list_kernel_ids())
        self._followed &= ids
        self._attachments = {id_: each for id_, each in self._attachments.items() if id_ in ids}
        for kernel_id in ids:
            self.of(kernel_id)

    def of(self, kernel_id: str, *, restarted: bool = False) -> Attachment:
        """The kernel's attachment, which is begun if the kernel has a new process."""
        manager = self._kernels.get_kernel(kernel_id)
        pid, known = local_pid(manager), self._attachments.get(kernel_id)
        if known and (pid == known.pid if pid else known.pid or not restarted):
            return known
        attachment = Attachment(pid, launches=known.launches + 1 if known else 0)
        self._attachments[kernel_id] = attachment
        if pid is None:
            if getattr(manager, "has_kernel", True):
                attachment.problem = "the kernel runs on another machine"
        elif manager.kernel_spec.language.lower() != "python":
            attachment.problem = "this is not a Python kernel"
        elif not self._enabled:
            attachment.problem = (
                "this server does not attach to kernels: run %load_ext jupyter_gpumem"
            )
        else:
            attachment.task = asyncio.create_task(self._attach(kernel_id, manager, attachment))
        return attachment

    def address(self, kernel_id: str, pids: tuple[int, ...]) -> str | None:
        """Where the kernel's agent listens, whether we started it or %load_ext did."""
        with contextlib.suppress(OSError):
            own = (socket_path(runtime_folder(), pid) for pid in pids)
            return self.of(kernel_id).address or next((str(p) for p in own if p.exists()), None)
        return None

    async def _attach(self, kernel_id: str, manager: Any, attachment: Attachment) -> None:
        try:
            address = await self._run_bootstrap(manager, attachment)
            if address is None or not Path(address).exists():
                raise RuntimeError("it has no Unix socket that the server can reach")
        except ProcessLookupError:
            attachment.problem = "the kernel has ended"
        except Exception as error:
            attachment.problem = f"the agent could not start: {error}"
            self._log.warning("Kernel %s: %s", kernel_id, attachment.problem)
        else:
            attachment.address, attachment.problem = address, None

    async def _run_bootstrap(self, manager: Any, attachment: Attachment) -> str | None:
        try:
            folder = str(runtime_folder())
        except OSError:  # the defaults need no folder
            folder = None
        names = {"source": kernel.__file__, "arguments": (folder, *self.defaults)}
        expression = f"(lambda d: (exec({_BOOTSTRAP!r}, d), d['address'])[1])({names!r})"
        session = manager.session.clone()
        session.session = session.msg_id  # its own identity: a shared one takes another's replies
        client = AsyncKernelClient(session=session)
        client.load_connection_info(manager.get_connection_info())
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        try:
            content = {"status": "aborted"}
            while content["status"] == "aborted":  # it stood in line behind a cell that failed
                client.execute(
                    "", silent=True, store_history=False, user_expressions={"agent": expression}
                )
                content = await _reply(client, manager, attachment.pid)
        finally:
            client.shell_channel.stop()
            client.context.destroy(linger=0)
        return _value(content)


async def _reply(client: AsyncKernelClient, manager: Any, pid: int | None) -> dict[str, Any]:
    while local_pid(manager) == pid and await ensure_async(manager.is_alive()):
        with contextlib.suppress(queue.Empty):
            return dict((await client.get_shell_msg(timeout=0.25))["content"])
    raise ProcessLookupError


def _value(content: dict[str, Any]) -> str | None:
    result = content.get("user_expressions", {}).get("agent")
    if result is None:
        raise RuntimeError("this kernel does not evaluate expressions")
    if result["status"] != "ok":
        raise RuntimeError(f"{result['ename']}: {result['evalue']}")
    address: str | None = ast.literal_eval(result["data"]["text/plain"])
    return address
