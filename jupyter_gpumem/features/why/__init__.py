"""Splitting a kernel's GPU memory into parts, each with what releases it."""

from ...core.arguments import Value
from ...core.command import Command
from . import parts, result


def _check_text(value: object) -> None:
    if not isinstance(value, (str, type(None))):
        raise ValueError('"name" must be a string')


COMMANDS = (
    Command(
        "why",
        "what holds this kernel's memory, or one variable's",
        (Value("name", "a variable or a path", "NAME", check=_check_text, completes="variables"),),
        run=parts.explain,
        show=result.explanation,
        summarize=result.summarize,
        permission="execute",
        changes=False,
        with_causes=True,
    ),
)
