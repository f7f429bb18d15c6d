"""Notebook names and activity, which each server publishes for kernels and the terminal."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.folder import runtime_folder
from ..machine.processes import system
from .snapshot import HolderState

_FIELDS = ("id", "name", "pid", "state", "last_activity", "has_session")


@dataclass(frozen=True)
class Kernel:
    """A kernel as its server describes it."""

    id: str
    name: str
    pid: int | None
    path: str | None = None
    state: HolderState | None = None
    last_activity: float | None = None
    has_session: bool = True  # without one, its name is a placeholder
    launches: int = 0
    managed: bool = False  # by the server that is asking
    remote: bool = False
    default_problem: str | None = None  # why the server's default limit was not applied
    other_release: str | None = None  # its jupyter_gpumem's version, if the protocol differs


class Publisher:
    def __init__(self) -> None:
        me = system.stat(os.getpid())
        self._name = f"server-{os.getpid()}-{me.start if me else 0}.json"
        self._published: list[dict[str, object]] = []

    def publish(self, kernels: Sequence[Kernel]) -> None:
        entries = [
            {name: getattr(kernel, name) for name in _FIELDS} for kernel in kernels if kernel.pid
        ]
        path = runtime_folder() / self._name  # which makes the folder again, if it was cleaned
        if entries != self._published or (entries and not path.exists()):
            draft = path.with_suffix(".draft")
            draft.write_text(json.dumps(entries))
            draft.replace(path)
            self._published = entries

    def withdraw(self) -> None:
        with contextlib.suppress(OSError):
            (runtime_folder() / self._name).unlink()


def published_kernels(files: Sequence[Path]) -> list[Kernel]:
    """The kernels of the other live servers. A killed server's file is removed."""
    kernels = []
    for path in files:
        if not (path.name.startswith("server-") and path.name.endswith(".json")):
            continue
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            pid, start = map(int, path.stem.split("-")[1:])
            server = system.stat(pid)
            if server is None or server.start != start:
                path.unlink()
            elif pid != os.getpid():
                entries = json.loads(path.read_text())
                kernels += [Kernel(**{name: entry[name] for name in _FIELDS}) for entry in entries]
    return kernels
