"""The picture of the machine at one moment. Sizes are in bytes, and None is unknown."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..machine.attribution.groups import Census
from ..machine.readings import Problem

SCHEMA = 1
OTHER_USER = "another user"


class Device(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index, which nobody needs
    uuid: str | None
    name: str
    total: int | None
    reserved: int | None
    used: int | None
    free: int | None
    unattributed: int | None
    utilization: int | None
    error: str | None
    shared: bool


class DeviceUse(NamedTuple):
    bytes: int | None
    source: str  # driver, framework, or unattributed if it holds some of what nobody is listed for
    allocated: int | None = None
    cached: int | None = None
    limit: int | None = None


class Holder(NamedTuple):
    id: str
    kind: str
    name: str
    user: str | None = None
    pids: tuple[int, ...] = ()
    kernel_id: str | None = None
    state: str | None = None
    idle_seconds: float | None = None
    stray: str | None = None
    actions: tuple[str, ...] = ()
    bytes: int | None = None
    host_bytes: int | None = None
    devices: Mapping[str, DeviceUse] = {}
    path: str | None = None  # of its notebook, on the server that is asking
    note: str | None = None
    limit: str | None = None
    limit_problem: str | None = None
    unavailable: Mapping[str, str] = {}  # why an action is missing
    detached_pids: tuple[int, ...] = ()  # those that outlive a kernel's shutdown
    foreign: bool = False
    current: bool = False  # the kernel that is asking

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {
            "pids": list(self.pids),
            "actions": list(self.actions),
            "devices": {uuid: use._asdict() for uuid, use in self.devices.items()},
            "unavailable": dict(self.unavailable),
            "detached_pids": list(self.detached_pids),
        }


@dataclass(frozen=True)
class Snapshot:
    time: float
    stale: bool = False
    age: float = 0.0
    problems: tuple[Problem, ...] = ()
    devices: tuple[Device, ...] = ()
    holders: tuple[Holder, ...] = ()
    # For the package's own use: who belongs to whom, and the driver's figure by UUID and pid.
    _census: Census | None = field(default=None, repr=False, compare=False)
    _sizes: Mapping[str, Mapping[int, int | None]] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "time": self.time,
            "stale": self.stale,
            "age": self.age,
            "problems": [{"code": each.code, "message": each.message} for each in self.problems],
            "devices": [device._asdict() for device in self.devices],
            "holders": [holder.to_dict() for holder in self.holders],
        }


def find(snapshot: Snapshot, holder_id: str) -> Holder | None:
    return next((holder for holder in snapshot.holders if holder.id == holder_id), None)


def anonymous(snapshot: Snapshot) -> Snapshot:
    """The same, without the names of other users and of their programs."""
    holders = tuple(
        each._replace(user=None, name=f"{OTHER_USER}'s {each.kind}") if each.foreign else each
        for each in snapshot.holders
    )
    return replace(snapshot, holders=holders)
