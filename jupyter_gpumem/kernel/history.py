"""The references that IPython keeps on the user's behalf: outputs and the last traceback."""

from __future__ import annotations

import re
import sys
from types import TracebackType
from typing import Any, NamedTuple

_RECENT = ("_", "__", "___")
_MISSING = object()


class Failure(NamedTuple):
    """A stored exception, where it is still known, and its frames."""

    error: BaseException | None
    traceback: TracebackType | None


def variables(shell: Any) -> dict[str, object]:
    """The user's own names."""
    names = dict(shell.user_ns)
    for name, value in shell.user_ns_hidden.items():
        if names.get(name, _MISSING) is value:
            del names[name]
    return names


def outputs(shell: Any) -> list[tuple[str, object]]:
    """Each object in the output history once, under its best name."""
    entries = [(f"Out[{number}]", value) for number, value in _numbered(shell).items()]
    entries += [(name, getattr(shell.displayhook, name, None)) for name in _RECENT]
    entries += [(name, shell.user_ns_hidden[name]) for name in _output_names(shell)]
    entries.append(("_", getattr(shell.last_execution_result, "result", None)))
    distinct: dict[int, tuple[str, object]] = {}
    for label, value in entries:
        distinct.setdefault(id(value), (label, value))
    return list(distinct.values())


def _numbered(shell: Any) -> dict[int, object]:
    return shell.history_manager.output_hist  # type: ignore[no-any-return]


def _output_names(shell: Any) -> list[str]:
    return [name for name in shell.user_ns_hidden if re.fullmatch(r"_{1,3}|_\d+", name)]


def forget_output(shell: Any, value: object) -> None:
    """Remove one object from the output history, in every place that holds it."""
    numbered = _numbered(shell)
    for number in [number for number, entry in numbered.items() if entry is value]:
        del numbered[number]
    for name in _output_names(shell):
        if shell.user_ns_hidden[name] is not value:
            continue
        for namespace in (shell.user_ns, shell.user_ns_hidden):
            if namespace.get(name) is value:  # the user may have taken the name since
                if name in _RECENT:
                    namespace[name] = ""  # as in a new shell, so that IPython goes on updating it
                else:
                    del namespace[name]
    for name in _RECENT:
        if getattr(shell.displayhook, name, None) is value:
            setattr(shell.displayhook, name, "")
    if getattr(shell.last_execution_result, "result", None) is value:
        shell.last_execution_result = None


def failures(shell: Any) -> list[Failure]:
    """The stored tracebacks: as a rule one, which several places share."""
    candidates = (
        getattr(sys, "last_value", None),
        getattr(sys, "last_exc", None),
        getattr(shell.last_execution_result, "error_in_exec", None),
    )
    errors = {id(error): error for error in candidates if isinstance(error, BaseException)}
    found = [Failure(error, error.__traceback__) for error in errors.values()]
    for traceback in (getattr(sys, "last_traceback", None), _formatter_traceback(shell)):
        if traceback and not any(_same(traceback, failure.traceback) for failure in found):
            found.append(Failure(None, traceback))
    return found


def _formatter_traceback(shell: Any) -> TracebackType | None:
    traceback = getattr(shell.InteractiveTB, "tb", None)
    return traceback if isinstance(traceback, TracebackType) else None


def _same(first: TracebackType | None, second: TracebackType | None) -> bool:
    """Whether two tracebacks end at the same raise."""
    while first and first.tb_next:
        first = first.tb_next
    while second and second.tb_next:
        second = second.tb_next
    return first is second


def forget_failure(shell: Any, failure: Failure) -> None:
    """Drop IPython's references to a failure. An exception that the user kept stays whole."""
    if _same(getattr(sys, "last_traceback", None), failure.traceback):
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
    if _same(_formatter_traceback(shell), failure.traceback):
        shell.InteractiveTB.tb = None
    last_error = getattr(shell.last_execution_result, "error_in_exec", None)
    if last_error is not None and last_error is failure.error:
        shell.last_execution_result = None


def causes(error: BaseException | None) -> list[BaseException]:
    """An error and those that it was raised from.

    One that merely happened inside an `except` block stands alone: that block may have been
    hours of training at a smaller batch size.
    """
    chain: list[BaseException] = []
    while error is not None and not any(error is known for known in chain):
        chain.append(error)
        if error.__cause__ is None and error.__suppress_context__:  # raise ... from None
            error = error.__context__
        else:
            error = error.__cause__
    return chain
