"""Moving a kernel's GPU tensors to RAM, and back."""

from ...core.arguments import Flag, Words
from ...core.command import Command
from . import parking, result

COMMANDS = (
    Command(
        "park",
        "move the tensors to RAM until the next cell",
        run=parking.park,
        show=result.parking,
        permission="execute",
        event="park",
    ),
    Command(
        "unpark",
        "bring them back now",
        (Flag("wait", "wait until the GPU has room"),),
        run=parking.unpark,
        permission="execute",
    ),
    Command(
        "save",
        "write parked weights to a new file",
        (Words("words", "a variable and a file", "NAME FILE", completes="variables"),),
        run=parking.save,
    ),
)
