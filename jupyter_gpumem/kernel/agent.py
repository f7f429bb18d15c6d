"""The thread that answers for a kernel on a Unix socket, also while a cell runs.

A connection carries one request and its replies, each a line of JSON:

    > {"protocol": 1, "command": "free", "all": false}
    < {"status": "queued"}               if a cell is running
    < {"ask": "gpus"}                    each time the command needs the driver's figures
    > [...]
    < {"status": "done", "result": ...}  or {"status": "refused", "message": "..."}

The caller supplies the figures so that they are taken right around the work, with no cell
in between. This thread itself only reads counters; the rest waits its turn on the main thread.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .folder import socket_path
from .protocol import PROTOCOL, Gpu

if TYPE_CHECKING:
    from .session import Session

_REQUEST_SECONDS = 1.0
_ANSWER_SECONDS = 5.0


class _Caller:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")

    def read(self, seconds: float) -> Any:
        self._connection.settimeout(seconds)
        return json.loads(self._lines.readline(1 << 20))

    def send(self, **message: object) -> None:
        with contextlib.suppress(OSError):  # the caller has left
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def look(self) -> list[Gpu]:
        self.send(ask="gpus")
        try:
            return list(self.read(_ANSWER_SECONDS))
        except (OSError, ValueError):
            return []

    def answer(self, work: Callable[[], object]) -> None:
        try:
            self.send(status="done", result=work())
        except ValueError as error:
            self.send(status="refused", message=str(error))
        except (Exception, KeyboardInterrupt) as error:  # none of which may reach the kernel's loop
            self.send(status="refused", message=f"the kernel could not do it: {error!r}")
        finally:
            self.close()

    def close(self) -> None:
        self._lines.close()
        self._connection.close()


class Agent:
    def __init__(self, session: Session, folder: Path) -> None:
        self._session = session
        self._pid = os.getpid()
        self.path = socket_path(folder, self._pid)
        self.path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(str(self.path))
            self._listener.listen(16)
        except OSError:
            self._listener.close()
            raise
        atexit.register(self._remove)
        # A forked worker would keep the socket alive, and callers waiting, after the kernel died.
        os.register_at_fork(after_in_child=self._listener.close)
        threading.Thread(target=self._serve, name="gpumem-agent", daemon=True).start()

    def _remove(self) -> None:
        if os.getpid() == self._pid:
            self.path.unlink(missing_ok=True)

    def _serve(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                caller = _Caller(self._listener.accept()[0])
            except OSError:  # out of descriptors for now
                time.sleep(1)
                continue
            try:
                self._handle(caller, caller.read(_REQUEST_SECONDS))
            except Exception as error:  # a print from this thread would land in the user's cell
                caller.send(status="refused", message=f"bad request: {error!r}")
                caller.close()

    def _handle(self, caller: _Caller, request: dict[str, Any]) -> None:
        session, command = self._session, request["command"]
        if request["protocol"] != PROTOCOL:
            raise ValueError("the kernel has another release of jupyter_gpumem than the caller")
        if command == "status":
            caller.answer(session.status)
            return
        ended = session.turns.ended
        commands: dict[str, Callable[[], object]] = {
            "why": lambda: session.why(caller.look),
            # Whoever confirmed `all` had not seen what a cell that ends in between leaves.
            "free": lambda: session.free(
                caller.look,
                everything=request.get("all") is True,
                spare_last_cell=session.turns.ended != ended,
            ),
            "trim": lambda: session.trim(caller.look),
            "limit": lambda: session.limit(caller.look, request.get("limit")),
        }
        work = commands[command]
        if session.turns.busy:
            caller.send(status="queued")
        session.turns.submit(lambda: caller.answer(work))
