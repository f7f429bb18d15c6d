"""The plain data that crosses the kernel's boundary, as JSON or in a direct call.

The two sides may be different releases. Add keys freely; any other change needs a new PROTOCOL.
A connection to the agent carries one request and its replies, each a line of JSON:

    > {"protocol": 1, "command": "free", "all": false}
    < {"status": "queued"}               if a cell is running
    < {"ask": "gpus"}                    each time the command needs the driver's figures
    > [...]
    < {"status": "done", "result": ...}  or {"status": "refused", "message": "..."}

The caller supplies the figures, so that they are taken with no cell between them and the work.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Literal, NewType, TypedDict

from .sizes import known_sum

PROTOCOL = 1

STATUS_SECONDS = 0.25  # how long a poll waits for the agents
REQUEST_SECONDS = 1.0  # how long the agent waits for a caller's request
SNAPSHOT_SECONDS = 6.0  # how long a server waits for a snapshot
FIGURES_SECONDS = SNAPSHOT_SECONDS + 2  # how long the agent waits for figures from that snapshot

State = Literal["applied", "pending", "needs restart", "not applied"]
PartKind = Literal["variable", "traceback", "output", "unreachable", "cache", "children", "context"]
DeviceKey = NewType("DeviceKey", str)


def device_key(uuid: str) -> DeviceKey:
    """NVML's UUID without its GPU- or MIG- prefix, which is how CUDA knows the device."""
    return DeviceKey(uuid.partition("-")[2])


def encode(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Gpu(TypedDict):
    """One GPU as NVML shows it to this kernel's caller."""

    uuid: str
    index: int
    total: int | None
    reserved: int | None
    free: int | None
    own: int | None  # the driver's figure for the kernel's process
    children: int


# Takes a fresh reading from outside. An empty list means that there is none to be had.
ReadGpus = Callable[[], list[Gpu]]


def by_key(gpus: list[Gpu]) -> dict[DeviceKey, Gpu]:
    return {device_key(gpu["uuid"]): gpu for gpu in gpus}


class _Age(TypedDict, total=False):
    counted_at: float  # only if they are not from this moment


class Counters(_Age):
    """One allocator's own figures for one GPU."""

    allocated: int | None
    cached: int | None
    peak: int | None
    limit: int | None


def combined(allocators: Iterable[Counters]) -> Counters:
    """Several allocators' counters as one. A figure that any of them lacks is unknown."""
    each = list(allocators)
    total = Counters(
        allocated=known_sum([counters["allocated"] for counters in each]),
        cached=known_sum([counters["cached"] for counters in each]),
        peak=each[0]["peak"] if len(each) == 1 else None,  # peaks do not add
        limit=known_sum([counters["limit"] for counters in each]),
    )
    if times := [counters["counted_at"] for counters in each if "counted_at" in counters]:
        total["counted_at"] = min(times)
    return total


class Status(TypedDict):
    """What the agent says at any moment, also while a cell runs."""

    pid: int
    busy: bool
    idle_since: float
    allocators: dict[DeviceKey, dict[str, Counters]]  # for each GPU with a context, by framework
    devices: dict[DeviceKey, Counters]  # the same combined, which release 0.1.0 reads
    limit: str | None
    limit_problem: str | None
    commands: list[str]
    faults: list[str]


class FrameworkState(TypedDict):
    """Whether a setting holds for one framework, and why."""

    name: str
    state: State
    reason: str


class Setting(TypedDict):
    """The result of limit, growth and use."""

    summary: str
    bytes: int | None
    states: list[FrameworkState]
    notes: list[str]
    warnings: list[str]


class Part(TypedDict):
    """A share of the kernel's memory on one GPU."""

    kind: PartKind
    label: str
    bytes: int
    detail: str
    remedy: str


class Breakdown(TypedDict):
    uuid: str
    index: int | None
    bytes: int | None
    parts: list[Part]


class Explanation(TypedDict):
    """The result of why."""

    devices: list[Breakdown]
    notes: list[str]


class Kept(TypedDict):
    """A traceback or an output that alone holds GPU memory."""

    label: str
    bytes: int


class Release(TypedDict):
    """The result of free."""

    message: str
    freed: int | None
    held: int | None  # afterwards
    notes: list[str]
    kept: list[Kept]
    needs_restart: bool


class Shortage(TypedDict):
    """What an out-of-memory error says of itself."""

    framework: str
    requested: int | None
    limit_is_fixed: bool  # so a new one takes a restart


class _Outcome(TypedDict):
    status: Literal["done", "queued", "refused"]
    message: str


class Answer(_Outcome, total=False):
    """What the panel gets for an action. It also has the keys of the command's result."""

    freed: int | None
    notes: list[str]
    needs_restart: bool
    action: str  # with `time`, in the answer to a queued action
    time: float


def refused(message: str) -> Answer:
    return Answer(status="refused", message=message)
