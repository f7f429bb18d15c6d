"""The result of `why`."""

from __future__ import annotations

from dataclasses import InitVar, dataclass, fields
from typing import TypedDict, TypeVar

from ...core import html, text
from ...core.messages import CauseCode, PartKind, Result, Role
from ...core.remedies import listed
from ...core.sizes import format_bytes
from ...core.text import Row, Section
from . import grouping
from .grouping import PartData

T = TypeVar("T", "Part", "Cause")


class BreakdownData(TypedDict):
    uuid: str
    index: int | None
    ordinal: int | None  # CUDA's number
    bytes: int | None
    parts: list[PartData]


class ExplanationData(TypedDict):
    name: str | None  # the path that was asked about
    devices: list[BreakdownData]
    notes: list[str]


@dataclass(frozen=True)
class Part:
    kind: PartKind
    label: str
    bytes: int
    detail: str
    remedy: str
    role: Role | None = None
    loses: str = ""
    origin: str | None = None


@dataclass(frozen=True)
class Cause:
    code: CauseCode
    bytes: int
    message: str
    remedy: str
    loses: str


@dataclass(frozen=True)
class Breakdown:
    uuid: str
    index: int | None
    bytes: int | None
    parts: list[Part]
    ordinal: int | None = None  # CUDA's number

    @property
    def _title(self) -> str:
        if self.index is None:
            return self.uuid
        renumbered = self.ordinal not in (None, self.index)
        return f"GPU {self.index}" + (f" (cuda:{self.ordinal} here)" if renumbered else "")


@dataclass(frozen=True, repr=False)
class Explanation:
    devices: list[Breakdown]
    notes: list[str]
    causes: list[Cause]  # of the latest out-of-memory error
    name: str | None
    sections: InitVar[list[Section]]

    def __post_init__(self, sections: list[Section]) -> None:
        vars(self)["_sections"] = sections  # not a field, so that `asdict` gives only data

    def __repr__(self) -> str:
        return text.table([], vars(self)["_sections"], self.notes)

    def _repr_html_(self) -> str:
        return html.table([], vars(self)["_sections"], self.notes)


def explanation(data: Result) -> Explanation:
    devices, sections = [], []
    for each in data["devices"]:
        device = Breakdown(**each | {"parts": [_public(Part, part) for part in each["parts"]]})
        holds = f"{data['name'] or 'this kernel'} holds {format_bytes(device.bytes)}"
        devices.append(device)
        for group in grouping.of(each["parts"]):
            sections.append(_section(device._title, holds if device.bytes else "", group))
    causes = [_public(Cause, each) for each in data.get("causes", ())]
    return Explanation(devices, data["notes"], causes, data["name"], sections)


def summarize(data: Result) -> Result:
    return {"devices": [each | {"groups": grouping.of(each["parts"])} for each in data["devices"]]}


def _public(cls: type[T], data: Result) -> T:
    """The data also has keys that only the panel needs."""
    return cls(**{each.name: data[each.name] for each in fields(cls)})


def _section(title: str, summary: str, group: grouping.Group) -> Section:
    if group["in_ram"]:
        summary = f"parked, {format_bytes(group['bytes'])} in RAM"
    rows = [_row(row) for row in group["rows"]]
    if labels := group["smaller"]:
        size = format_bytes(group["smaller_bytes"])
        rows.append(Row("smaller parts", size, listed(labels, most=4)))
    shares = (share for share in group["shares"] if share["bytes"] >= group["bytes"] / 200)
    return Section(title, summary, rows, {share["name"]: share["bytes"] for share in shares})


def _row(row: grouping.Row) -> Row:
    ending = f"releasing it loses {row['loses'] or 'nothing'}" if row["lines"] else row["comment"]
    details = "; ".join(filter(None, [row["facts"], ending]))
    code = tuple(row["remedy"].splitlines()) if row["lines"] else ()
    return Row(row["label"], format_bytes(row["bytes"]), details, code=code)
