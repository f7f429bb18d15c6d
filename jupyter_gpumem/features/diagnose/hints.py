"""The few lines under an out-of-memory traceback: its causes, and what helps."""

from __future__ import annotations

from ...core.messages import Cause, Facts
from ...core.text import printable

_MOST_LINES = 4


def hint(facts: Facts, causes: list[Cause]) -> str:
    lines = [cause["message"] for cause in causes[: _MOST_LINES - 1]] or [
        "the cause is not clear. `%gpumem why` shows this kernel, and `%gpumem` the rest."
    ]
    if kept := facts["call"]["kept"]:
        lines.append(
            "only this error's traceback still has some of your values, so it stays. "
            f"`%gpumem free --keep` keeps them as {', '.join(kept)}; a plain free loses them."
        )
    return "\n".join(printable(f"gpumem: {line}") for line in lines)
