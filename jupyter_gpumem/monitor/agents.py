"""The client of the kernels' agents. `core.messages` has the messages and the timeouts."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import json
import socket
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, cast

from .. import PROTOCOL, __version__
from ..core.folder import socket_owner
from ..core.messages import STATUS_SECONDS, Gpu, Result, Status, encode, refused
from ..machine.processes import system

Progress = Literal["queued", "running"]

ENDED = refused("The kernel ended before it could do this.")

_RETRY_SECONDS = 0.25
_REBIND_SECONDS = 10.0  # an agent whose socket was removed has made a new one by then


class AgentError(Exception):
    """The agent refused a request, or its reply cannot be read."""


class OtherReleaseError(AgentError):
    def __init__(self, version: str) -> None:
        super().__init__(mismatch(version))
        self.version = version


def mismatch(version: str, viewer: str = "the server") -> str:
    return (
        f"It has jupyter_gpumem {version}, and {viewer} has {__version__}. Run "
        "`pip install --upgrade jupyter_gpumem` for the older one, and restart that."
    )


async def _no_gpus() -> list[Gpu]:
    return []


async def call(
    path: Path,
    request: Mapping[str, object],
    read_gpus: Callable[[], Awaitable[list[Gpu]]] = _no_gpus,
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> Result:
    """Wait for a result, however long the running cell takes. OSError if the kernel ends."""
    loop, received = asyncio.get_running_loop(), b""
    with socket.socket(socket.AF_UNIX) as connection:
        await _connect(connection, path)
        await loop.sock_sendall(connection, encode({**request, "protocol": PROTOCOL}))
        while chunk := await loop.sock_recv(connection, 1 << 16):
            *lines, received = (received + chunk).split(b"\n")
            try:
                for reply in map(json.loads, lines):
                    if reply.get("protocol") != PROTOCOL:
                        raise OtherReleaseError(str(reply.get("version", "of another release")))
                    if "ask" in reply:
                        on_progress("running")
                        await loop.sock_sendall(connection, encode(await read_gpus()))
                    elif reply["status"] == "queued":
                        on_progress("queued")
                    elif reply["status"] == "done":
                        return dict(reply["result"])
                    else:
                        raise AgentError(reply["message"])
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise AgentError(f"The kernel's answer is not readable: {error!r}") from None
    raise ConnectionResetError


async def _connect(connection: socket.socket, path: Path) -> None:
    """Polls fill the backlog of an agent behind a long C call. asyncio takes that for success."""
    connection.setblocking(False)
    while True:
        with contextlib.suppress(BlockingIOError):
            return connection.connect(str(path))
        await asyncio.sleep(_RETRY_SECONDS)


class Poller:
    def __init__(self) -> None:
        self._answers: dict[int, tuple[float, Status]] = {}  # by pid, with the time of each
        self.other_releases: dict[int, str] = {}  # by pid, the version of an agent that differs

    def poll(self, files: Sequence[Path]) -> dict[int, Status]:
        """Each agent's status, by pid. One that does not answer keeps its last, marked as old."""
        now, paths = time.time(), {pid: path for path in files if (pid := socket_owner(path))}
        if paths and hasattr(socket, "AF_UNIX"):
            with contextlib.closing(asyncio.SelectorEventLoop()) as loop:
                tasks = [loop.create_task(self._ask(*each, now)) for each in paths.items()]
                loop.run_until_complete(asyncio.wait(tasks, timeout=STATUS_SECONDS))
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks))
        self.other_releases = {p: each for p, each in self.other_releases.items() if p in paths}
        self._answers = {
            pid: (then, status)
            for pid, (then, status) in self._answers.items()
            if pid in paths or (now - then < _REBIND_SECONDS and system.stat(pid))
        }
        return {
            pid: status if then == now else _outdated(status, then)
            for pid, (then, status) in self._answers.items()
        }

    async def _ask(self, pid: int, path: Path, now: float) -> None:
        try:
            self._answers[pid] = now, cast("Status", await call(path, {"command": "status"}))
        except OtherReleaseError as error:
            self._answers.pop(pid, None)
            self.other_releases[pid] = error.version
        except AgentError:
            pass  # it keeps its last status
        except OSError:
            self._answers.pop(pid, None)
            if system.stat(pid) is None:
                path.unlink(missing_ok=True)


def _outdated(status: Status, then: float) -> Status:
    """A kernel that does not answer, as during a C call that holds the GIL, is not known idle."""
    old = copy.deepcopy(status)
    old["busy"] = True
    for allocators in old["allocators"].values():
        for counters in allocators.values():
            counters.setdefault("counted_at", then)
    return old
