"""The subcommands of %gpumem."""

from __future__ import annotations

import argparse
import difflib
import re
from collections.abc import Callable
from typing import NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from .. import doctor
from ..actions import kill
from . import api, local, results


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; %gpumem? shows the usage")


def _value(rest: str) -> str | None:
    """The one argument of a setting, with the quotes or equals sign that people put around it."""
    if variable := re.search(r"\$(\w+)", rest):  # IPython leaves what it cannot expand
        raise ValueError(f"there is no variable {variable[1]!r}")
    return rest.removeprefix("=").strip().strip("'\"") if rest else None


def _growth(rest: str) -> object:
    word = _value(rest)
    choices = {None: None, "on": True, "true": True, "off": False, "false": False}
    if (word and word.lower()) not in choices:
        raise ValueError(f"growth takes on or off, not {word!r}")
    return api.growth(choices[word and word.lower()])


def _use(rest: str) -> object:
    value = _value(rest)
    return api.use(value and value.strip("[]()"))


def _free(rest: str) -> object:
    parser = _Parser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--all", action="store_true")
    options = parser.parse_intermixed_args(rest.replace(",", " ").split())
    return api.free(*(name.strip("'\"") for name in options.names), all=options.all)


def _kill(rest: str) -> None:
    parser = _Parser()
    kill.add_arguments(parser)
    options = parser.parse_intermixed_args(rest.replace(",", " ").split())
    if options.strays == bool(options.pids):
        parser.error("kill takes either pids or --strays")
    if options.yes and options.pids:
        raise ValueError(
            "--yes goes only with --strays: when this cell is run again, "
            "the pid may be someone else's"
        )
    confirm = (lambda: True) if options.yes else kill.ask
    kill.kill(
        local.monitor(), options.pids or None, force=options.force, say=print, confirm=confirm
    )


def _doctor(rest: str) -> None:
    parser = _Parser()
    parser.add_argument("--allocate", action="store_true")
    allocate = parser.parse_args(rest.split()).allocate
    print(doctor.report(doctor.diagnose(local.monitor(), allocate=allocate)))


def _status() -> object:
    return results.Snapshot(**vars(local.monitor().snapshot(thorough=True)))


def _plain(action: Callable[[], object]) -> Callable[[str], object]:
    def command(rest: str) -> object:
        _Parser().parse_args(rest.split())
        return action()

    return command


_COMMANDS: dict[str, Callable[[str], object]] = {
    "limit": lambda rest: api.limit(_value(rest)),
    "growth": _growth,
    "use": _use,
    "why": _plain(api.why),
    "free": _free,
    "watch": _plain(api.watch),
    "kill": _kill,
    "doctor": _doctor,
}


def _unknown(line: str, word: str) -> str:
    meant = difflib.get_close_matches(word.lower(), _COMMANDS, n=1)
    if meant:
        return f"there is no subcommand {word!r}; did you mean {meant[0]}?"
    if re.match(r"[.\d]", line):
        return f"{line!r} is not a subcommand; did you mean %gpumem limit {line}?"
    return f"there is no subcommand {word or line!r}; choose from {', '.join(_COMMANDS)}"


def run(line: str) -> None:
    line = line.strip()
    word = re.split(r"[\s=]", line)[0]
    if line and word not in _COMMANDS:
        raise UsageError(_unknown(line, word))
    try:
        result = _COMMANDS[word](line[len(word) :].strip()) if line else _status()
    except ValueError as error:
        raise UsageError(str(error)) from None
    if result is not None:
        display(result)
