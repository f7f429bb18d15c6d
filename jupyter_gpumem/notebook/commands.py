"""Reading a %gpumem line, by the table of commands, and showing the result."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from IPython.core.error import UsageError
from IPython.display import display

from ..commands import COMMANDS, ON, Command
from ..core.text import printable
from ..features.doctor import checks
from ..features.stop import kill
from ..memory import paths, retained
from . import api, assistance, local, results


def _kill(*, pids: Sequence[int], yes: bool, **options: bool) -> None:
    if any(pid < 0 for pid in pids):
        raise ValueError("kill takes pids, and no signal")
    if yes and pids:
        raise ValueError(
            "--yes goes only with --strays: when this cell is run again, "
            "the pid may be someone else's"
        )
    kill.kill(local.monitor(), pids=pids, yes=yes, say=print, confirm=kill.ask, **options)


def _doctor(*, allocate: bool) -> None:
    print(checks.report(checks.diagnose(local.monitor(), allocate=allocate)))


def _wait(size: str = "", timeout: str | None = None) -> None:
    try:
        display(api.wait(size, timeout))
    except TimeoutError as error:
        raise ValueError(str(error)) from None
    except KeyboardInterrupt:
        raise ValueError("the wait was interrupted") from None


def _client(name: str) -> object:
    shell = local.session().cells.shell
    variables = retained.variables(shell) if shell else {}
    paths.check_length(name)
    if (place := paths.resolve(name, variables)) is None:
        raise ValueError(retained.no_such_path(name, variables))
    return place.value


# The commands that need more than the kernel's own package.
_LOCAL: dict[str, Callable[..., None]] = {
    "": lambda: display(local.snapshot(thorough=True)),
    "watch": lambda: display(api.watch()),
    "history": lambda: display(api.history()),
    "trace": lambda on=None: display(api.trace(on)),
    "wait": _wait,
    "kill": _kill,
    "doctor": _doctor,
}
_ON_A_CLUSTER: dict[str, Callable[..., object]] = {
    "": api.snapshot,
    "limit": lambda limit=None, **options: api.limit(limit, **options),
    "free": lambda names, **options: api.free(*names, **options),
}
_NO_SUBCOMMAND = Command("", "", (ON,))


def run(line: str) -> None:
    line = line.strip()
    if leading := re.fullmatch(r"(--on[ =]\s*\S+)\s+(.*)", line):
        line = f"{leading[2]} {leading[1]}"
    name, words = "" if line.startswith("--on") else re.split(r"[\s=]", line)[0], line.split()
    if name in assistance.HELP:
        print(assistance.help_on("".join(words[1:2])))
    elif line and not line.startswith("--on") and name not in assistance.subcommands():
        raise UsageError(assistance.unknown(line, name))
    elif {"--help", "-h"} & set(words) or (words[1:] == ["help"] and name not in ("free", "why")):
        print(assistance.help_on(name))
    else:
        try:
            _run(COMMANDS.get(name, _NO_SUBCOMMAND), line[len(name) :].strip())
        except ValueError as error:
            meant = name and assistance.corrected(line)
            raise UsageError(f"did you mean %gpumem {meant}?" if meant else str(error)) from None


def _run(command: Command, rest: str) -> None:
    name, arguments = command.name, command.from_line(rest)
    if client := ON in command.arguments and arguments.pop("on"):
        display(_ON_A_CLUSTER[name](**arguments, on=_client(client)))
    elif name in _LOCAL:
        _LOCAL[name](**arguments)
    elif name in results.VIEWS:
        display(results.VIEWS[name](local.run(name, **arguments)))
    else:
        print(printable(local.run(name, **arguments)["message"]))
