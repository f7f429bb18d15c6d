"""The result of `limit`, `growth` and `use`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypedDict

from ...core import text
from ...core.messages import FrameworkState, Result, State


class SettingData(TypedDict):
    summary: str
    bytes: int | None
    states: list[FrameworkState]
    in_effect: bool  # whether there is a setting that makes a difference here
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True, repr=False)
class Setting:
    summary: str
    bytes: int | None
    states: dict[str, State]  # by framework
    reasons: dict[str, str]
    notes: list[str]
    warnings: list[str]
    _state_lines: list[str]

    def __repr__(self) -> str:
        states = (f"  {line}" for line in self._state_lines)
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        return text.table([self.summary, *states, *self.notes, *warnings], [])


def _state_lines(data: Result) -> list[str]:
    """Where nothing is set, a state matters only if something else is still in force."""
    shown = (s for s in data["states"] if data["in_effect"] or s["state"] == "needs restart")
    return [f"{each['name']}: {each['state']} ({each['reason']})" for each in shown]


def setting(data: Result) -> Setting:
    return Setting(
        data["summary"],
        data["bytes"],
        {each["name"]: each["state"] for each in data["states"]},
        {each["name"]: each["reason"] for each in data["states"]},
        data["notes"],
        data["warnings"],
        _state_lines(data),
    )


def summarize(data: Result) -> Result:
    return {
        "message": data["summary"],
        "notes": _state_lines(data) + data["warnings"],
        "needs_restart": any(each["state"] == "needs restart" for each in data["states"]),
    }


def plain(summary: str, states: list[FrameworkState], *, in_effect: bool = True) -> SettingData:
    return SettingData(
        summary=summary, bytes=None, states=states, in_effect=in_effect, notes=[], warnings=[]
    )
