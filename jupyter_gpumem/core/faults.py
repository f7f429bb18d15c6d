"""The latest errors that were kept from the user's cells, for `doctor` to print.

They are stored as text: an exception's frames would keep the user's tensors alive.
"""

from __future__ import annotations

import contextlib
import json
import os
import traceback

from .introspect import class_name, error_text

LOG = "JUPYTER_GPUMEM_FAULT_LOG"  # names a file that gets each of them with its traceback
_KEPT = 20
_latest: dict[str, str] = {}  # by activity, so that one in a loop does not push out the others


class CannotInspectError(Exception):
    """A known limit, and no fault. The message says why some memory cannot be looked at."""


def record(activity: str, error: BaseException) -> None:
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    place = f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    _latest.pop(activity, None)
    text = f"{activity}: {class_name(error)}: {error_text(error)[:300]} ({place})"
    _latest[activity] = text
    for oldest in list(_latest)[:-_KEPT]:
        _latest.pop(oldest, None)
    if path := os.environ.get(LOG):
        entry = {"fault": text, "frames": traceback.format_tb(error.__traceback__)}
        with contextlib.suppress(OSError), open(path, "a") as log:
            log.write(json.dumps(entry) + "\n")


class contained:
    """Record an error in the block, and carry on after the block. Every cell passes several."""

    __slots__ = ("_activity",)

    def __init__(self, activity: str) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, Exception):
            record(self._activity, error)
        return isinstance(error, Exception)


def reason(activity: str, error: Exception) -> str:
    """Why something could not be inspected. An error that is no known limit is recorded."""
    if isinstance(error, CannotInspectError):
        return str(error)
    record(activity, error)
    return "an internal error, which `%gpumem doctor` shows"


def latest() -> list[str]:
    return list(_latest.values())
