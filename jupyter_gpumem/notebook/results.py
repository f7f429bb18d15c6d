"""What the functions return. Each result displays itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, TypeVar

from ..kernel.commands import Result
from ..kernel.protocol import PartKind, State
from ..kernel.sizes import format_bytes
from ..monitor import snapshot
from ..render import html, text

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")


def _pick(cls: type[T], data: Result, **converted: object) -> T:
    """A result from plain data, which a newer kernel may have given more keys."""
    return cls(**{field.name: data[field.name] for field in fields(cls)} | converted)


class Snapshot(snapshot.Snapshot):
    """Displayed, and so saved in the notebook, it leaves out other users' names."""

    def __repr__(self) -> str:
        return text.snapshot_text(snapshot.anonymous(self))

    def _repr_html_(self) -> str:
        shown = snapshot.anonymous(self)
        return html.table(text.notices(shown), text.sections(shown))


@dataclass(frozen=True, repr=False)
class Setting:
    summary: str
    bytes: int | None
    states: dict[str, State]  # by framework
    reasons: dict[str, str]
    notes: list[str]
    warnings: list[str]

    def __repr__(self) -> str:
        states = (
            f"  {name}: {state} ({self.reasons[name]})" for name, state in self.states.items()
        )
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        return text.table([self.summary, *states, *self.notes, *warnings], [])


def setting(result: Result) -> Setting:
    states = {each["name"]: each["state"] for each in result["states"]}
    reasons = {each["name"]: each["reason"] for each in result["states"]}
    return _pick(Setting, {**result, "states": states, "reasons": reasons})


@dataclass(frozen=True)
class Part:
    kind: PartKind
    label: str
    bytes: int
    detail: str
    remedy: str


@dataclass(frozen=True)
class Breakdown:
    uuid: str
    index: int | None
    bytes: int | None
    parts: list[Part]


@dataclass(frozen=True, repr=False)
class Explanation:
    devices: list[Breakdown]
    notes: list[str]

    def _sections(self) -> list[text.Section]:
        return [
            text.Section(
                title=device.uuid if device.index is None else f"GPU {device.index}",
                summary=f"this kernel holds {format_bytes(device.bytes)}" if device.bytes else "",
                rows=[
                    text.Row(
                        name=part.label,
                        amount=format_bytes(part.bytes),
                        details=part.detail or f"To release: {part.remedy}",
                        remarks=(f"To release: {part.remedy}",) if part.detail else (),
                        share=part.bytes / device.bytes if device.bytes else None,
                    )
                    for part in device.parts
                ],
            )
            for device in self.devices
        ]

    def __repr__(self) -> str:
        return text.table([], self._sections(), self.notes)

    def _repr_html_(self) -> str:
        return html.table([], self._sections(), self.notes)


def explanation(result: Result) -> Explanation:
    devices = [
        _pick(Breakdown, device, parts=[_pick(Part, part) for part in device["parts"]])
        for device in result["devices"]
    ]
    return _pick(Explanation, result, devices=devices)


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
        lines = [self.message, *self.notes]
        if self.held and not (self.freed or rows or self.needs_restart):
            lines.append("`%gpumem why` says what holds it.")
        return text.table(lines, [text.Section(title, "", rows)] if rows else [])


def release(result: Result) -> Release:
    kept: dict[str, int] = {}
    for each in result["kept"]:
        kept[each["label"]] = kept.get(each["label"], 0) + each["bytes"]
    return _pick(Release, result, kept=kept)


# How the magic shows a command's result. For a command that is not here, it prints the message.
VIEWS: dict[str, Callable[[Result], object]] = {
    "limit": setting,
    "growth": setting,
    "use": setting,
    "why": explanation,
    "free": release,
}
