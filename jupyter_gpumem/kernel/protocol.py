"""The plain data that crosses the kernel's boundary, as JSON or in a direct call.

The two sides may be different releases. Add keys freely; any other change needs a new PROTOCOL.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypedDict

PROTOCOL = 1

APPLIED = "applied"
PENDING = "pending"
NEEDS_RESTART = "needs restart"
NOT_APPLIED = "not applied"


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
Look = Callable[[], list[Gpu]]


class Usage(TypedDict):
    """An allocator's own counters for one GPU."""

    allocated: int | None
    cached: int | None
    peak: int | None
    limit: int | None


class State(TypedDict):
    """Whether a setting holds for one framework, and why."""

    name: str
    state: str
    reason: str


class Setting(TypedDict):
    """The answer to limit, growth and use."""

    summary: str
    bytes: int | None
    states: list[State]
    notes: list[str]
    warnings: list[str]


class Status(TypedDict):
    """What the agent says at any moment, also while a cell runs."""

    pid: int
    busy: bool
    idle_since: float
    devices: dict[str, Usage]  # the GPUs with a context, by UUID less its GPU- or MIG- prefix
    limit: str | None
    limit_problem: str | None


class Part(TypedDict):
    """A share of the kernel's memory on one GPU."""

    kind: str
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
    """The answer to why."""

    devices: list[Breakdown]
    notes: list[str]


class Kept(TypedDict):
    """A traceback or an output that alone holds GPU memory."""

    label: str
    bytes: int


class Release(TypedDict):
    """The answer to free."""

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


def bare(uuid: str) -> str:
    """Drop the prefix that NVML gives a UUID and CUDA does not."""
    return uuid.partition("-")[2]
