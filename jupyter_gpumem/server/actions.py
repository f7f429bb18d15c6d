"""What the panel's buttons do."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jupyter_core.utils import ensure_async

from ..actions import kill
from ..kernel.protocol import Gpu
from ..monitor.monitor import gpus_for
from ..monitor.snapshot import Holder, Snapshot
from . import client
from .kernels import ManagedKernels

Answer = dict[str, Any]

_SILENT_SECONDS = 1.0  # a busy kernel's agent that says nothing for this long is behind a C call
_RUNNING_SECONDS = 30.0
_QUEUED = {"status": "queued", "message": "Queued until the running cell ends."}


def _together(answers: list[Answer]) -> Answer:
    """Several outcomes as one, so that a queued Limit does not hide what a queued Free got back."""
    return {key: value for answer in answers for key, value in answer.items()} | {
        "status": "done" if all(each["status"] == "done" for each in answers) else "refused",
        "message": " ".join(answer["message"] for answer in answers),
        "notes": [note for answer in answers for note in answer.get("notes", [])],
        "needs_restart": any(answer.get("needs_restart") for answer in answers),
    }


class Actions:
    def __init__(self, server: Any, kernels: ManagedKernels) -> None:
        self.kernels = kernels
        self._manager = server.kernel_manager
        self._sessions = server.session_manager
        self._pending: dict[tuple[str, str], asyncio.Task[Answer]] = {}
        self._batches: dict[str, dict[str, asyncio.Task[Answer]]] = {}  # by holder and command
        self._deferred: dict[str, Answer] = {}

    def deferred(self, snapshot: Snapshot) -> dict[str, Answer]:
        """By holder, the state or outcome of its last queued action."""
        ids = {holder.id for holder in snapshot.holders}
        self._deferred = {id_: answer for id_, answer in self._deferred.items() if id_ in ids}
        return self._deferred

    async def run(self, holder: Holder, command: str, **arguments: object) -> Answer:
        """Have the agent do something, now if the kernel is idle and otherwise after the cell."""
        key = holder.id, repr((command, arguments))
        # A second click joins the first. Not so a limit, where the order of the values counts.
        if key in self._pending and command != "limit":
            return _QUEUED
        news: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def on_news(word: str) -> None:
            if not news.done():
                news.set_result(word)

        task = self._pending[key] = asyncio.create_task(
            self.complete(holder, {"command": command, **arguments}, on_news)
        )
        task.add_done_callback(lambda _: self._pending.pop(key, None))
        either: list[asyncio.Future[Any]] = [task, news]
        seconds = _SILENT_SECONDS if holder.state == "busy" else _RUNNING_SECONDS
        await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if news.done() and news.result() == "running":
            await asyncio.wait([task], timeout=_RUNNING_SECONDS)
        if task.done():
            if command != "why":
                self._deferred.pop(holder.id, None)
            return task.result()
        if command != "why":  # which changes nothing, and is simply asked again
            self._defer(holder, command, task)
        return _QUEUED

    def _defer(self, holder: Holder, command: str, task: asyncio.Task[Answer]) -> None:
        """A holder shows as queued until all that waits for its cell is done."""
        batch = self._batches.setdefault(holder.id, {})
        batch.pop(command, None)
        batch[command] = task

        def record(answer: Answer) -> None:
            self._deferred[holder.id] = {**answer, "action": [*batch][-1], "time": time.time()}

        def finish(_: object) -> None:
            done = all(each.done() and not each.cancelled() for each in batch.values())
            if done and self._batches.get(holder.id) is batch:
                del self._batches[holder.id]
                record(_together([each.result() for each in batch.values()]))

        record(_QUEUED)
        task.add_done_callback(finish)

    async def complete(
        self,
        holder: Holder,
        request: dict[str, object],
        on_news: Callable[[str], None] = lambda _: None,
    ) -> Answer:
        address = self.kernels.address(holder)
        if address is None:
            return client.ENDED
        pid = int(Path(address).stem.rpartition("-")[2])  # the kernel's own, not its wrapper's

        async def look() -> list[Gpu]:
            thorough = request["command"] == "why"  # so that every child process is known
            return gpus_for(await self.kernels.snapshot(fresh=True, thorough=thorough), pid)

        answer = await client.command(address, request, look, on_news)
        await self.kernels.snapshot(fresh=True)  # so that the next poll shows the result
        return answer

    async def stop(self, holder: Holder, pids: Sequence[int], *, bulk: bool) -> Answer:
        if not self.kernels.is_ours(holder):
            monitor = self.kernels.monitor
            outcome = await asyncio.to_thread(
                kill.stop_confirmed, monitor, holder.id, pids, bulk=bulk
            )
            return outcome.to_dict()
        if bulk:
            raise kill.RefusedError("a kernel of this server is never a stray")
        before = self.kernels.monitor.last()
        sessions = await ensure_async(self._sessions.list_sessions())
        own = [each["id"] for each in sessions if each["kernel"]["id"] == holder.kernel_id]
        if own:
            await ensure_async(self._sessions.delete_session(own[0]))
        else:
            await ensure_async(self._manager.shutdown_kernel(holder.kernel_id))
        return await self._account(f"Shut down {holder.name}.", holder, before)

    async def restart(self, holder: Holder) -> Answer:
        before = self.kernels.monitor.last()
        try:
            await ensure_async(self._manager.restart_kernel(holder.kernel_id))
        except Exception as error:  # its environment may have been removed since it started
            return {"status": "refused", "message": f"{holder.name} did not restart: {error}"}
        return await self._account(f"Restarted {holder.name}.", holder, before)

    async def _account(self, done: str, holder: Holder, before: Snapshot) -> Answer:
        await self.kernels.refresh()
        after, freed = await asyncio.to_thread(
            kill.settle, self.kernels.monitor, before, set(holder.pids)
        )
        sentences = [done, *([kill.describe_return(freed)] if holder.devices else [])]
        sentences += kill.describe_remaining(after, set(holder.pids))
        return {
            "status": "done",
            "message": " ".join(sentences),
            "freed": freed if holder.pids else None,
        }
