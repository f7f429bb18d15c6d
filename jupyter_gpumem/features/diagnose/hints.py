"""The few lines under an out-of-memory traceback: its causes, and what helps."""

from __future__ import annotations

from ...core.messages import Cause, Facts
from ...core.remedies import quoted
from ...core.sizes import MIB, format_bytes
from ...core.text import printable

_MOST_LINES = 4


def hint(facts: Facts, causes: list[Cause]) -> str:
    lines = [each["message"] for each in causes[: _MOST_LINES - 1]]
    lines = lines or [
        "the cause is not clear. `%gpumem why` shows this kernel, and `%gpumem` the rest."
    ]
    is_too_large = bool(causes) and causes[0]["code"] == "too-large"  # its advice names no line
    if is_too_large and facts["leftovers"]:
        lines.append(
            f"run {quoted(causes[0])} before the retry: this step's tensors are still held."
        )
    elif facts["pinned"] >= MIB and (is_too_large or not (causes and causes[0]["drops_traceback"])):
        size = format_bytes(facts["pinned"])
        lines.append(f"run `%gpumem free` before the retry: this error's traceback holds {size}.")
    return "\n".join(printable(f"gpumem: {line}") for line in lines)
