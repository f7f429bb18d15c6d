"""The result of `why`: one bar by role, the rows that matter, and the rest in one line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TypedDict, TypeVar

from ...core import html, text
from ...core.messages import CauseCode, PartKind, Remedy, Result, Role
from ...core.remedies import listed
from ...core.sizes import MIB, format_bytes
from ...core.text import Row, Section

T = TypeVar("T", "Part", "Cause")

_GROUPS = {"optimizer": "optimizer state", "variable": "other variables", "library": "libraries"}
_GROUPS |= {"traceback": "tracebacks", "output": "outputs", "parked": "other tensors"}


class PartData(Remedy):
    """A share of the kernel's memory on one GPU."""

    kind: PartKind
    label: str
    bytes: int
    detail: str
    role: Role | None
    origin: str | None  # such as In[7]:3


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
    name: str | None = None

    def _sections(self) -> list[Section]:
        holder = self.name or "this kernel"
        return [s for d in self.devices for s in sections(d._title, holder, d.bytes, d.parts)]

    def __repr__(self) -> str:
        return text.table([], self._sections(), self.notes)

    def _repr_html_(self) -> str:
        return html.table([], self._sections(), self.notes)


def explanation(data: Result) -> Explanation:
    devices = [
        Breakdown(**each | {"parts": [_public(Part, part) for part in each["parts"]]})
        for each in data["devices"]
    ]
    causes = [_public(Cause, each) for each in data.get("causes", ())]
    return Explanation(devices, data["notes"], causes, data["name"])


def _public(cls: type[T], data: Result) -> T:
    """The data also has keys that only the panel needs."""
    return cls(**{each.name: data[each.name] for each in fields(cls)})


def sections(title: str, holder: str, total: int | None, parts: Sequence[Part]) -> list[Section]:
    """One for the GPU, and one for what is parked from it."""
    parked = [replace(part, remedy="") for part in parts if part.kind == "parked"]
    here = [part for part in parts if part.kind != "parked"]
    summary = f"{holder} holds {format_bytes(total)}" if total else ""
    found = [_section(title, summary, here)] if here or not parked else []
    if parked:
        size = format_bytes(sum(part.bytes for part in parked))
        found.append(_section(title, f"parked, {size} in RAM", parked))
    return found


def _section(title: str, summary: str, parts: Sequence[Part]) -> Section:
    whole = sum(part.bytes for part in parts)
    small = [part for part in parts if part.bytes < min(whole / 50, 64 * MIB)]
    rows = [_row(part) for part in parts if part not in small]
    if small:
        size, labels = sum(part.bytes for part in small), [part.label for part in small]
        rows.append(Row("smaller parts", format_bytes(size), listed(labels, most=4)))
    bar: dict[str, int] = {}
    for part in parts:
        group = part.role or part.kind
        bar[_GROUPS.get(group, group)] = bar.get(_GROUPS.get(group, group), 0) + part.bytes
    return Section(title, summary, rows, {name: n for name, n in bar.items() if n >= whole / 200})


def _row(part: Part) -> Row:
    role = "" if not part.role or part.role in part.label else _GROUPS.get(part.role, part.role)
    details = "; ".join(filter(None, [role, part.origin and f"from {part.origin}", part.detail]))
    loses = f"loses {part.loses}" if part.loses else "loses nothing"
    lines = tuple(part.remedy.splitlines())
    if not part.remedy.startswith(("%", "import")) and "\n" not in part.remedy:
        prose = part.remedy.removeprefix("# ")
        return Row(part.label, format_bytes(part.bytes), "; ".join(filter(None, [details, prose])))
    return Row(
        part.label,
        format_bytes(part.bytes),
        "; ".join(filter(None, [details, f"releasing it {loses}"])),
        code=lines,
    )
