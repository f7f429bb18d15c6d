"""The few lines under an out-of-memory traceback: its causes, and what helps."""

from __future__ import annotations

from ...core.messages import Cause, Facts
from ...core.text import printable

_MOST_LINES = 4


def can_fit(facts: Facts, causes: list[Cause]) -> bool:
    """Whether `fit` is worth offering."""
    return facts["can_fit"] and any(cause["code"] == "too-large" for cause in causes[:1])


def hint(facts: Facts, causes: list[Cause]) -> str:
    offers_fit = can_fit(facts, causes)
    most = _MOST_LINES - 1 - offers_fit
    lines = [cause["message"] for cause in causes[:most]] or [
        "the cause is not clear. `%gpumem why` shows this kernel, and `%gpumem` the rest."
    ]
    if offers_fit:
        lines.append("`%gpumem fit` says which batch fits, without another failed run.")
    if kept := facts["call"]["kept"]:
        lines.append(
            "only this error's traceback still has some of your values, so it stays. "
            f"`%gpumem free --keep` keeps them as {', '.join(kept)}; a plain free loses them."
        )
    return "\n".join(printable(f"gpumem: {line}") for line in lines)
