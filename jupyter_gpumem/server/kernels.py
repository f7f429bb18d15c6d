"""The server's own kernels, and the snapshot that has them in it."""

from __future__ import annotations

import asyncio
import contextlib
import posixpath
from typing import Any

from jupyter_core.utils import ensure_async

from ..kernel.folder import runtime_folder
from ..machine.readings import Kernel
from ..machine.snapshot import Holder, Snapshot
from ..overview.monitor import Monitor
from ..overview.registry import Publisher
from .attach import Attacher, local_pid

SHARED_SECONDS = 1.5  # a snapshot this young serves every tab that asks
AGENT_ACTIONS = ("free", "limit", "why")


class ManagedKernels:
    def __init__(self, server: Any, attacher: Attacher, monitor: Monitor) -> None:
        self.monitor = monitor
        self._manager = server.kernel_manager
        self._sessions = server.session_manager
        self._attacher = attacher
        self._publisher: Publisher | None = None

    def any_local(self) -> bool:
        """Whether there is anything to publish or withdraw. Asking a gateway costs a request."""
        managers = map(self._manager.get_kernel, self._manager.list_kernel_ids())
        return any(kernel.pid for kernel in self.monitor.managed) or any(map(local_pid, managers))

    async def refresh(self) -> list[Kernel]:
        sessions: dict[str, dict[str, Any]] = {}
        for session in await ensure_async(self._sessions.list_sessions()):
            kernel_id = session["kernel"]["id"]
            if kernel_id not in sessions or session["type"] == "notebook":  # over its console
                sessions[kernel_id] = session
        kernels = [
            self._describe(id_, sessions.get(id_)) for id_ in self._manager.list_kernel_ids()
        ]
        self.monitor.managed = kernels
        with contextlib.suppress(OSError):  # the snapshot reports a folder that is not usable
            self._publisher = self._publisher or Publisher(runtime_folder())
            self._publisher.publish(kernels)
        return kernels

    def withdraw(self) -> None:
        if self._publisher:
            self._publisher.withdraw()

    def _describe(self, kernel_id: str, session: dict[str, Any] | None) -> Kernel:
        manager, attachment = self._manager.get_kernel(kernel_id), self._attacher.of(kernel_id)
        state = getattr(manager, "execution_state", None)
        if session:
            path = session["path"] if session["type"] == "notebook" else None
            name = posixpath.basename(path) if path else session["name"] or session["path"]
        else:
            path, name = None, f"{manager.kernel_name} kernel {kernel_id[:8]}"
            connected = getattr(self._manager, "_kernel_connections", {}).get(kernel_id)
            if state != "busy" and not connected:
                state = "unused"
        activity = getattr(manager, "last_activity", None)
        return Kernel(
            id=kernel_id,
            name=name,
            pid=attachment.pid,
            path=path,
            state=state,
            last_activity=activity.timestamp() if activity else None,
            launches=attachment.launches,
            managed=True,
        )

    async def snapshot(self, *, fresh: bool = False, thorough: bool = False) -> Snapshot:
        """The event loop never waits for the driver, only this request does, and briefly."""
        max_age = 0.0 if fresh or thorough else SHARED_SECONDS
        if not self.monitor.is_recent(max_age):
            await self.refresh()
        future, patience = self.monitor.request(max_age=max_age, thorough=thorough)
        if not future.done() and patience:
            await asyncio.wait([asyncio.wrap_future(future)], timeout=patience)
        return future.result() if future.done() else self.monitor.last(stale=True)

    def is_ours(self, holder: Holder) -> bool:
        return holder.kernel_id is not None and holder.kernel_id in self._manager

    def address(self, holder: Holder) -> str | None:
        return self._attacher.address(holder.kernel_id or "", holder.pids)

    def with_actions(self, holder: Holder) -> Holder:
        """A holder with what the server can do to it, before permissions."""
        if not self.is_ours(holder):
            return holder
        if self.address(holder):
            holder = holder._replace(actions=(*AGENT_ACTIONS, "restart", "stop"), unavailable={})
        else:
            reason = self._attacher.of(holder.kernel_id or "").problem or "it has no agent"
            unavailable = dict.fromkeys(AGENT_ACTIONS, reason)
            holder = holder._replace(actions=("restart", "stop"), unavailable=unavailable)
        attachment, default = (
            self._attacher.of(holder.kernel_id or ""),
            self._attacher.defaults.limit,
        )
        if default and attachment.problem and not holder.limit:
            problem = f"the default of {default} was not applied, as {attachment.problem}"
            holder = holder._replace(limit_problem=problem)
        return holder
