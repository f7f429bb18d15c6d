"""Waiting until a GPU has room.

A waiter that goes ahead leaves a claim in the runtime folder. The user's other waiters count that
memory as taken until its job has allocated it, has ended, or has had its time.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import psutil

from ...core.folder import runtime_folder
from ...core.messages import Gpu
from ...core.remedies import listed, who_holds
from ...core.sizes import format_bytes
from ...core.text import format_duration, printable
from ...monitor.monitor import Monitor
from ...monitor.survey import Survey

CLAIM_SECONDS = 180.0
_POLL_SECONDS, _STEADY_SECONDS = 0.5, 1.5  # a job that restarts lets go of its memory for a moment
_NEARLY_ALL = 0.9
_SHELLS = {"ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"}
_NEXT_COMMAND_SECONDS = 2.0  # within this, a shell has started the job that it waited for


@dataclass(frozen=True, repr=False)
class Room:
    index: int
    uuid: str
    free: int
    _advice: str = ""

    def __repr__(self) -> str:
        return f"GPU {self.index} has {format_bytes(self.free)} free. {self._advice}".strip()


@dataclass(frozen=True)
class Claim:
    pid: int  # this process or one of its descendants will take the memory
    started: float
    uuid: str
    bytes: int
    held: int  # by them, when the claim was made
    time: float
    waiter_started: float

    def is_superseded(self, for_pid: int, began: float) -> bool:
        """Whether the same kernel or shell is asking again, with its last job over."""
        if self.pid != for_pid or self.time > began:
            return False
        if for_pid == os.getpid():
            return True
        with contextlib.suppress(psutil.Error):
            return psutil.Process(for_pid).children() == [psutil.Process()]
        return False

    def is_dormant(self) -> bool:
        """Whether it is a shell's, which takes no memory itself and is running no job."""
        with contextlib.suppress(psutil.Error):
            shell = psutil.Process(self.pid)
            return (
                time.time() - self.time > _NEXT_COMMAND_SECONDS
                and Path(shell.exe()).name in _SHELLS
                and all(each.create_time() < self.waiter_started for each in shell.children())
            )
        return False

    def outstanding(self, survey: Survey) -> int:
        held = _held(survey, self.uuid, self.pid, self.started)
        if held is None or time.time() - self.time > CLAIM_SECONDS:
            return 0
        taken = max(0, held - self.held)
        return 0 if taken >= _NEARLY_ALL * self.bytes else self.bytes - taken


def _held(survey: Survey, gpu: str, pid: int, started: float) -> int | None:
    """None if the process has ended."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.create_time() == started and process.status() != psutil.STATUS_ZOMBIE:
            family = (process, *process.children(recursive=True))
            return sum(survey.sizes.get(gpu, {}).get(each.pid) or 0 for each in family)
    return None


@contextlib.contextmanager
def _locked() -> Iterator[Path]:
    import fcntl

    folder = runtime_folder()
    with (folder / "claims.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def _promised(folder: Path, survey: Survey, for_pid: int, began: float) -> dict[str, int]:
    """By GPU. A claim that is settled or superseded is removed."""
    promised: dict[str, int] = {}
    for path in folder.glob("claim-*.json"):
        size = 0
        with contextlib.suppress(ValueError, TypeError):
            claim = Claim(**json.loads(path.read_text()))
            size = 0 if claim.is_superseded(for_pid, began) else claim.outstanding(survey)
            if size and not claim.is_dormant():
                promised[claim.uuid] = promised.get(claim.uuid, 0) + size
        if not size:
            path.unlink()
    return promised


def _claim(folder: Path, survey: Survey, gpu: str, size: int, pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        started = psutil.Process(pid).create_time()
        held = _held(survey, gpu, pid, started) or 0
        claim = Claim(pid, started, gpu, size, held, time.time(), psutil.Process().create_time())
        (folder / f"claim-{uuid.uuid4().hex}.json").write_text(json.dumps(vars(claim)))


def _check(size: int, gpus: Sequence[Gpu], spare: Mapping[str, int], *, on_all: bool) -> None:
    if not gpus:
        raise ValueError("there is no GPU to wait for; `jupyter gpumem doctor` says why")
    usable = [
        (gpu["total"] or 0) - (gpu["reserved"] or 0) - (gpu["own"] or 0) + spare.get(gpu["uuid"], 0)
        for gpu in gpus
    ]
    if size > (most := min(usable) if on_all else max(usable)):
        beside = " beside what this kernel holds" if any(each["own"] for each in gpus) else ""
        raise ValueError(
            f"{format_bytes(size)} can never be free: the most is {format_bytes(most)}{beside}"
        )


def _describe(gpu: Gpu, promised: int) -> str:
    names = who_holds(gpu)
    names[:0] = [f"{format_bytes(promised)} is promised to another waiter"] * bool(promised)
    who = f" ({listed(names, most=2)})" if names else ""
    return f"GPU {gpu['index']} has {format_bytes(gpu['free'])} free{who}"


def wait(
    monitor: Monitor,
    size: int,
    gpus: Sequence[Gpu],
    *,
    timeout: float | None,
    say: Callable[[str], None],
    on_all: bool = False,
    for_pid: int | None = None,
    spare: Mapping[str, int] = MappingProxyType({}),
) -> Room:
    """Until one of these GPUs has the room, or all. It is for `for_pid`, or this process.

    `spare` is what this process holds on each GPU and is not using.
    """
    _check(size, gpus, spare, on_all=on_all)
    wanted, began = {each["uuid"] for each in gpus}, time.monotonic()
    for_pid, asked_at = for_pid or os.getpid(), time.time()
    since: dict[str, float] = {}  # by UUID: from when it has had the room
    while True:
        survey = monitor.snapshot()
        found = [] if survey.stale else survey.gpus_for(os.getpid())
        found, now = [each for each in found if each["uuid"] in wanted], time.monotonic()
        with _locked() as folder:
            promised = _promised(folder, survey, for_pid, asked_at)
            usable = {g["uuid"]: (g["free"] or 0) + spare.get(g["uuid"], 0) for g in found}
            room = {gpu: free - promised.get(gpu, 0) for gpu, free in usable.items()}
            since = {gpu: since.get(gpu, now) for gpu, free in room.items() if free >= size}
            ready = [g for g in found if now - since.get(g["uuid"], now) >= _STEADY_SECONDS]
            ready.sort(key=lambda each: -room[each["uuid"]])
            needed = len(wanted) if on_all else 1
            if len(ready) >= needed:
                for gpu in ready[:needed]:
                    if (fresh := size - spare.get(gpu["uuid"], 0)) > 0:
                        _claim(folder, survey, gpu["uuid"], fresh, for_pid)
                return Room(ready[0]["index"], ready[0]["uuid"], usable[ready[0]["uuid"]])
        if len(since) < needed:
            found.sort(key=lambda each: -room[each["uuid"]])
            states = [_describe(each, promised.get(each["uuid"], 0)) for each in found[:3]]
            state = printable("; ".join(states) or "the driver is not answering")
            if timeout is not None and now - began >= timeout:
                waited = format_duration(timeout)
                raise TimeoutError(f"no room for {format_bytes(size)} after {waited}: {state}")
            say(f"Waiting for {format_bytes(size)}: {state}")
        time.sleep(_POLL_SECONDS)
