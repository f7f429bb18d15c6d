"""Running a command in one of the user's own kernels, from a terminal."""

from __future__ import annotations

import asyncio

from ..core.command import Command
from ..core.folder import runtime_folder, socket_path
from ..core.messages import Gpu, Result
from ..core.terminal import DONE, FAILED, REFUSED
from ..core.text import printable
from . import agents
from .monitor import Monitor


def run(command: Command, monitor: Monitor, *, pid: int) -> int:
    """Return the exit status. Only its owner can reach a kernel's socket."""
    survey = monitor.snapshot(thorough=True)
    holder = next((holder for holder in survey.holders if pid in holder.pids), None)
    status = holder and survey.status_of(holder)
    if holder is None or not status:
        reason = f"pid {pid} is not one of your kernels on the GPU"
        if holder and not holder.foreign and holder.kind == "kernel":
            reason = survey.mismatches.get(holder.id, "run %load_ext jupyter_gpumem in it first")
            reason = f"{holder.name} cannot be reached: {reason}"
        print(printable(f"Refused: {reason.rstrip('.')}."))
        return REFUSED
    try:
        result = asyncio.run(_send(command, monitor, status["pid"]))
    except agents.AgentError as error:
        print(printable(f"Refused by {holder.name}: {error}"))
        return REFUSED
    except OSError:
        print(agents.ENDED["message"])
        return FAILED
    text = "Queued until its running cell ends." if result is None else command.show(result)
    print(f"{printable(holder.name)}: {text}")
    return DONE


async def _send(command: Command, monitor: Monitor, pid: int) -> Result | None:
    """None if the kernel has queued it. A detached request is carried out though nobody waits."""

    async def read_gpus() -> list[Gpu]:
        return monitor.snapshot(thorough=True).gpus_for(pid)

    def on_progress(word: agents.Progress) -> None:
        if word == "queued":
            task.cancel()

    address = socket_path(runtime_folder(), pid)
    request = {"command": command.name, "detached": True}
    task = asyncio.create_task(agents.call(address, request, read_gpus, on_progress))
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()
