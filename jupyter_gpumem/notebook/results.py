"""What the functions return. Each result displays itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, TypeVar, cast

from ..commands import Result
from ..core import html, messages, text
from ..core.messages import CauseCode, State
from ..core.sizes import format_bytes
from ..features.limit.settings import worth_showing
from ..features.why.result import Part, sections
from ..monitor import snapshot

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")
_MOST_KEPT = 5


def _pick(cls: type[T], data: Result, **converted: object) -> T:
    """A result from plain data, which another release may have given more keys or fewer."""
    return cls(
        **{each.name: data[each.name] for each in fields(cls) if each.name in data} | converted
    )


class Snapshot(snapshot.Snapshot):
    """Displayed, and so saved in the notebook, it has a time and leaves out other users' names."""

    def __repr__(self) -> str:
        return f"{text.snapshot_text(snapshot.anonymous(self))}\n{text.as_of(self.time)}"

    def _repr_html_(self) -> str:
        shown = snapshot.anonymous(self)
        return html.table(text.notices(shown), text.sections(shown), [text.as_of(self.time)])


@dataclass(frozen=True, repr=False)
class Setting:
    summary: str
    bytes: int | None
    states: dict[str, State]  # by framework
    reasons: dict[str, str]
    notes: list[str]
    warnings: list[str]
    _shown: tuple[str, ...] = ()  # the frameworks whose state is worth a line

    def __repr__(self) -> str:
        states = (f"  {name}: {self.states[name]} ({self.reasons[name]})" for name in self._shown)
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        return text.table([self.summary, *states, *self.notes, *warnings], [])


def setting(result: Result) -> Setting:
    states = {each["name"]: each["state"] for each in result["states"]}
    reasons = {each["name"]: each["reason"] for each in result["states"]}
    shown = tuple(each["name"] for each in worth_showing(cast("messages.Setting", result)))
    return _pick(Setting, {**result, "states": states, "reasons": reasons, "_shown": shown})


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

    def _sections(self) -> list[text.Section]:
        holder = self.name or "this kernel"
        return [s for d in self.devices for s in sections(d._title, holder, d.bytes, d.parts)]

    def __repr__(self) -> str:
        return text.table([], self._sections(), self.notes)

    def _repr_html_(self) -> str:
        return html.table([], self._sections(), self.notes)


def explanation(result: Result) -> Explanation:
    devices = [
        _pick(Breakdown, device, parts=[_pick(Part, part) for part in device["parts"]])
        for device in result["devices"]
    ]
    return _pick(
        Explanation,
        result,
        devices=devices,
        causes=[_pick(Cause, each) for each in result["causes"]],
    )


@dataclass(frozen=True, repr=False)
class Release:
    message: str
    freed: int | None
    held: int | None  # afterwards
    notes: list[str]
    kept: dict[str, int]  # the bytes of each traceback and output that only `all` drops
    needs_restart: bool  # to get a framework's pool back

    def __repr__(self) -> str:
        title = "Kept, as each may be the only copy of a result. `%gpumem free --all` drops them:"
        rows = [text.Row(label, format_bytes(size), "") for label, size in self.kept.items()]
        if len(rows) > _MOST_KEPT + 1:
            rest = format_bytes(sum(list(self.kept.values())[_MOST_KEPT:]))
            rows[_MOST_KEPT:] = [text.Row(f"{len(rows) - _MOST_KEPT:,} more", rest, "")]
        lines = [self.message, *self.notes]
        if self.held and not (self.freed or rows or self.notes):
            lines.append("`%gpumem why` says what holds it.")
        return text.table(lines, [text.Section(title, "", rows)] if rows else [])


def release(result: Result) -> Release:
    kept: dict[str, int] = {}
    for each in result["kept"]:
        kept[each["label"]] = kept.get(each["label"], 0) + each["bytes"]
    return _pick(Release, result, kept=kept)


@dataclass(frozen=True, repr=False)
class Parking:
    message: str
    freed: int | None
    parked: int  # in RAM afterwards
    skipped: dict[str, int]  # the bytes that stay on the GPU, by reason
    notes: list[str]

    def __repr__(self) -> str:
        return text.table([self.message, *self.notes], [])


def parking(result: Result) -> Parking:
    return _pick(Parking, result)


# How the magic shows a command's result. For a command that is not here, it prints the message.
VIEWS: dict[str, Callable[[Result], object]] = {
    "limit": setting,
    "growth": setting,
    "use": setting,
    "why": explanation,
    "free": release,
    "park": parking,
}
