"""Moving a kernel's GPU tensors to RAM, and back."""

from ...core.arguments import TIME, Flag, Option, Words
from ...core.command import Command
from . import parking, result

_IDLE = Option("idle", "from now on, each time it is idle this long, or off", TIME, in_json=True)


def _names(what: str) -> Words:
    return Words("names", f"only these variables or paths{what}", "PATH", completes="variables")


COMMANDS = (
    Command(
        "park",
        "move the tensors to RAM, and lend the GPU out",
        (_names(", which then stay in RAM until unpark"), _IDLE),
        run=parking.park,
        show=result.parking,
        permission="execute",
        by_pid=True,
        event=lambda arguments: "park" if arguments.get("idle") is None else None,
    ),
    Command(
        "unpark",
        "bring them back now",
        (_names(""), Flag("wait", "wait until the GPU has room")),
        run=parking.unpark,
        show=result.parking,
        permission="execute",
    ),
    Command(
        "save",
        "write a model's weights to a new file",
        (Words("words", "a variable and a file", "NAME FILE", completes="variables"),),
        run=parking.save,
    ),
)
