"""The result of `why`: one bar by role, the rows that matter, and the rest in one line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...core.messages import PartKind, Role
from ...core.remedies import listed
from ...core.sizes import MIB, format_bytes
from ...core.text import Row, Section

_GROUPS = {"optimizer": "optimizer state", "variable": "other variables", "library": "libraries"}
_GROUPS |= {"traceback": "tracebacks", "output": "outputs", "parked": "other tensors"}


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
