"""Which cell and which line took the memory."""

from ...core.arguments import SWITCH
from ...core.command import Command
from . import queries, result

COMMANDS = (
    Command(
        "history",
        "which cell took the memory",
        run=queries.history,
        local=result.history,
        permission="execute",
        changes=False,
        any_thread=True,
    ),
    Command(
        "trace", "also record which line took it", (SWITCH,), queries.trace, local=result.trace
    ),
)
