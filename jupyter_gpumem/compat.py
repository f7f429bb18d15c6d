"""Working with release 0.1.0, which has no command table.

A kernel can have two releases in it: the server's copy, loaded by path, and one that the user
installs later. Whichever comes first puts its session on `sys`, and the other must use that.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from .commands import Result
from .core.messages import ReadGpus, Status
from .runtime.cells import Cells

OLD_COMMANDS = ["limit", "why", "free", "trim"]
OLD_ARGUMENTS = {"limit": ["limit"], "why": [], "free": ["all"], "trim": []}


def current_status(status: Mapping[str, Any]) -> Status:
    """A status from any release, with the keys that 0.1.0 lacks."""
    allocators = {key: {"all": counters} for key, counters in status["devices"].items()}
    missing: dict[str, object] = {
        "allocators": allocators,
        "commands": OLD_COMMANDS,
        "arguments": OLD_ARGUMENTS,
    }
    missing |= {
        "faults": [],
        "changes": status["idle_since"],
        "failure": None,
        "failure_is_current": False,
        "parked": 0,
        "can_park": False,
        "progress": None,
        "leak": None,
        "limit_needs_restart": False,
    }
    return cast("Status", {**missing, **status})


class OldMethods:
    """What the magics of 0.1.0 call on a session of this release."""

    cells: Cells

    def run(self, name: str, read_gpus: ReadGpus, arguments: Mapping[str, object]) -> Result:
        raise NotImplementedError

    @property
    def turns(self) -> Cells:
        return self.cells

    def limit(self, read_gpus: ReadGpus, value: object = None) -> Result:
        return self.run("limit", read_gpus, {"limit": value})

    def growth(self, value: bool | None = None) -> Result:
        return self.run("growth", list, {"on": value})

    def use(self, read_gpus: ReadGpus, wanted: str | None = None) -> Result:
        return self.run("use", read_gpus, {"gpus": wanted})

    def why(self, read_gpus: ReadGpus) -> Result:
        return self.run("why", read_gpus, {})

    def free(self, read: ReadGpus, names: Sequence[str] = (), *, everything: bool) -> Result:
        return self.run("free", read, {"names": names, "all": everything})


def upgrade(session: Any) -> None:
    """Give a session of 0.1.0 what the magics of this release use."""

    def run(name: str, read: ReadGpus, given: Mapping[str, Any]) -> object:
        if name == "growth":
            return session.growth(given.get("on"))
        if name == "free":
            return session.free(read, given.get("names", ()), everything=given.get("all", False))
        if name in ("limit", "use") and not given.get("children"):
            return getattr(session, name)(read, given.get("limit", given.get("gpus")))
        if name == "why" and not given.get("name"):
            return session.why(read)
        raise ValueError("this kernel was started with jupyter_gpumem 0.1.0, which lacks that")

    session.run, session.cells, session.read_gpus_with = run, Cells(), lambda _: None
