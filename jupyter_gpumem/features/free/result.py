"""The result of `free`."""

from __future__ import annotations

from dataclasses import dataclass

from ...core import text
from ...core.messages import Result
from ...core.sizes import format_bytes

_MOST_KEPT = 5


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
    return Release(**{**result, "kept": kept})
