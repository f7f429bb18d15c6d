"""The few lines under an out-of-memory traceback: its causes, and what helps."""

from __future__ import annotations

from ...core.messages import Cause, Facts
from ...core.sizes import MIB, format_bytes
from ...core.text import printable

_MOST_LINES = 4


def hint(facts: Facts, causes: list[Cause]) -> str:
    lines = [each["message"] for each in causes[: _MOST_LINES - 1]]
    lines = lines or [
        "the cause is not clear. `%gpumem why` shows this kernel, and `%gpumem` the rest."
    ]
    # Every `free` drops the traceback, and so does a restart.
    dropped = causes and any(
        word in causes[0]["message"] for word in ("%gpumem free", "Restart, and")
    )
    if causes and causes[0]["code"] == "too-large" and facts["leftovers"]:
        command = causes[0]["remedy"].partition("  #")[0].replace("\n", "`, then `")
        lines.append(f"run `{command}` before the retry: this step's tensors are still held.")
    elif facts["pinned"] >= MIB and not dropped:
        size = format_bytes(facts["pinned"])
        lines.append(f"run `%gpumem free` before the retry: this error's traceback holds {size}.")
    return "\n".join(printable(f"gpumem: {line}") for line in lines)
