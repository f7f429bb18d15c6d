"""Asking every kernel's agent for its counters at once."""

from __future__ import annotations

import contextlib
import json
import re
import selectors
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from ..kernel.protocol import PROTOCOL, Status
from ..machine.processes import system
from ..machine.readings import Allocators, Report

_SECONDS = 0.25
_REQUEST = json.dumps({"protocol": PROTOCOL, "command": "status"}).encode() + b"\n"


def as_report(status: Status) -> Report:
    return Report(
        busy=status["busy"],
        idle_since=status["idle_since"],
        devices={
            uuid: Allocators(usage["allocated"], usage["cached"], usage["limit"])
            for uuid, usage in status["devices"].items()
        },
        limit=status["limit"],
        limit_problem=status["limit_problem"],
    )


def poll(files: Sequence[Path], earlier: dict[int, Report]) -> dict[int, Report]:
    """Each agent's report, by pid. One that a C call keeps from answering keeps its last."""
    agents = {
        int(match[1]): path
        for path in files
        if (match := re.fullmatch(r"agent-([0-9]+)\.sock", path.name))
    }
    if not agents or not hasattr(socket, "AF_UNIX"):
        return {}
    reports = {}
    with contextlib.ExitStack() as resources:
        selector = resources.enter_context(selectors.DefaultSelector())
        for pid, path in agents.items():
            connection = resources.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            try:
                connection.connect(str(path))
                connection.send(_REQUEST)
                selector.register(connection, selectors.EVENT_READ, (pid, connection, bytearray()))
            except BlockingIOError:  # its backlog is full
                pass
            except OSError:
                if system.stat(pid) is None:
                    path.unlink(missing_ok=True)
                continue
            if pid in earlier:
                reports[pid] = earlier[pid]
        reports.update(_answers(selector))
    return reports


def _answers(selector: selectors.BaseSelector) -> dict[int, Report]:
    answers = {}
    deadline = time.monotonic() + _SECONDS
    while selector.get_map() and (left := deadline - time.monotonic()) > 0:
        for key, _ in selector.select(left):
            pid, connection, received = key.data
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                chunk = connection.recv(1 << 16)
                received += chunk
                if chunk and not received.endswith(b"\n"):
                    continue
                answers[pid] = as_report(json.loads(received)["result"])
            selector.unregister(connection)
    return answers
