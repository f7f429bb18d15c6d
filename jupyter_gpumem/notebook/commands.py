"""Reading a %gpumem line, by the table of commands, and showing the result."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Sequence

from IPython.core.error import UsageError
from IPython.display import display

from .. import doctor
from ..actions import kill
from ..kernel.commands import COMMANDS
from ..render.text import printable
from . import api, local, results


def _kill(*, pids: Sequence[int], yes: bool, **options: bool) -> None:
    if yes and pids:
        raise ValueError(
            "--yes goes only with --strays: when this cell is run again, "
            "the pid may be someone else's"
        )
    kill.kill(local.monitor(), pids=pids, yes=yes, say=print, confirm=kill.ask, **options)


def _doctor(*, allocate: bool) -> None:
    print(doctor.report(doctor.diagnose(local.monitor(), allocate=allocate)))


# The commands that need more than the kernel's own package.
_LOCAL: dict[str, Callable[..., None]] = {
    "watch": lambda: display(api.watch()),
    "history": lambda: display(api.history()),
    "trace": lambda on=None: display(api.trace(on)),
    "kill": _kill,
    "doctor": _doctor,
}


def _unknown(line: str, word: str, known: list[str]) -> str:
    meant = difflib.get_close_matches(word.lower(), known, n=1)
    if meant:
        return f"there is no subcommand {word!r}; did you mean {meant[0]}?"
    if re.match(r"[.\d]", line):
        return f"{line!r} is not a subcommand; did you mean %gpumem limit {line}?"
    return f"there is no subcommand {word or line!r}; choose from {', '.join(known)}"


def run(line: str) -> None:
    line = line.strip()
    name = re.split(r"[\s=]", line)[0]
    if not line:
        display(local.snapshot(thorough=True))
        return
    known = [name for name, command in COMMANDS.items() if command.usage is not None]
    if name not in known:
        raise UsageError(_unknown(line, name, known))
    try:
        arguments = COMMANDS[name].from_line(line[len(name) :].strip())
        if name in _LOCAL:
            _LOCAL[name](**arguments)
        elif name in results.VIEWS:
            display(results.VIEWS[name](local.run(name, **arguments)))
        else:
            print(printable(local.run(name, **arguments)["message"]))
    except ValueError as error:
        raise UsageError(str(error)) from None
