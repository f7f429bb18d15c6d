"""How the magic and the panel show a GPU's parts: one bar by role, the rows that matter, and the
rest in one line."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from ...core import remedies
from ...core.messages import PartKind, Remedy, Role
from ...core.sizes import MIB

_NAMES = {"optimizer": "optimizer state", "variable": "other variables", "library": "libraries"}
_NAMES |= {"traceback": "tracebacks", "output": "outputs", "parked": "other tensors"}
_NAMES |= {"unreachable": "other parts"}


class PartData(Remedy):
    """A share of the kernel's memory on one GPU."""

    kind: PartKind
    label: str
    bytes: int
    detail: str
    role: Role | None
    origin: str | None  # such as In[7]:3


class Row(PartData):
    facts: str  # its role, origin and detail


class Share(TypedDict):
    key: str  # a role, or the kind of the parts that have none
    name: str
    bytes: int


class Group(TypedDict):
    in_ram: bool
    bytes: int
    shares: list[Share]
    rows: list[Row]
    smaller: list[str]  # the labels of the parts that have no row
    smaller_bytes: int


def of(parts: Sequence[PartData]) -> list[Group]:
    """One group for the GPU, and one for what is parked from it."""
    parked: list[PartData] = [
        {**part, **remedies.make()} for part in parts if part["kind"] == "parked"
    ]
    here = [part for part in parts if part["kind"] != "parked"]
    groups = [_group(here, in_ram=False)] if here or not parked else []
    return [*groups, _group(parked, in_ram=True)] if parked else groups


def _group(parts: Sequence[PartData], *, in_ram: bool) -> Group:
    whole = sum(part["bytes"] for part in parts)
    smaller = [part for part in parts if part["bytes"] < min(whole / 50, 64 * MIB)]
    shares: dict[str, int] = {}
    for part in parts:
        key = part["role"] or part["kind"]
        shares[key] = shares.get(key, 0) + part["bytes"]
    return Group(
        in_ram=in_ram,
        bytes=whole,
        shares=[Share(key=key, name=_NAMES.get(key, key), bytes=n) for key, n in shares.items()],
        rows=[{**part, "facts": _facts(part)} for part in parts if part not in smaller],
        smaller=[part["label"] for part in smaller],
        smaller_bytes=sum(part["bytes"] for part in smaller),
    )


def _facts(part: PartData) -> str:
    role, origin = part["role"], part["origin"]
    named = _NAMES.get(role, role) if role and role not in part["label"] else ""
    return "; ".join(filter(None, [named, origin and f"from {origin}", part["detail"]]))
