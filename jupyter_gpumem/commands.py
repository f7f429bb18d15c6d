"""The table of commands. The agent, the routes, the widget, the magic and the terminal read it."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, NoReturn

from .core import words
from .core.arguments import Argument, Carried, Flag, Option, Value, Words, parse_switch
from .core.messages import Answer, Event
from .core.sizes import join_duration, parse_limit
from .features.free import releasing
from .features.history import queries as history
from .features.limit import selection, settings
from .features.park import parking
from .features.why import parts

Permission = Literal["read", "write", "execute"]  # on the server's resource `kernels`
Result = Mapping[str, Any]  # each command has a TypedDict of its own


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; %gpumem help shows the usage")


class Command(NamedTuple):
    name: str
    help: str
    arguments: tuple[Argument, ...] = ()
    # Takes a Context and the arguments, on the kernel's main thread between cells. A ValueError
    # is the user's mistake. Without `run`, the magic or the server does the work itself.
    run: Callable[..., Result] | None = None
    changes: bool = True  # a command that changes nothing is a GET, and allowed when read-only
    usage: str | None = None  # with it, the magic has the command
    permission: Permission | None = None  # with it, the panel has the command
    any_thread: bool = False  # it only reads our own records, so it does not wait for a cell
    event: Event | None = None  # its mark in the history
    with_causes: bool = False  # its result gets those of the latest out-of-memory error
    summarize: Callable[[Any], Result] = lambda _: {}  # what the panel needs beside the result

    def from_json(self, body: Mapping[str, object]) -> dict[str, Any]:
        return {name: v for each in self.arguments for name, v in each.from_json(body).items()}

    def from_line(self, rest: str) -> dict[str, Any]:
        """People put quotes, commas and an equals sign around what they type in a magic."""
        parser = _Parser(add_help=False, allow_abbrev=False)
        value = next((each for each in self.arguments if isinstance(each, Value)), None)
        for argument in self.arguments:
            if argument is not value:
                argument.add_to(parser)
        given = join_duration(words.split(rest, at_commas=value is None), f"--{TIMEOUT.name}")
        if value is None:
            return vars(parser.parse_intermixed_args(given))
        if variable := re.match(r"[^'\"]*\$(\w+)", rest):  # IPython leaves what it cannot expand
            raise ValueError(f"there is no variable {variable[1]!r}")
        options, others = parser.parse_known_args(given)
        if unknown := [word for word in others if word.startswith("--")]:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        text = " ".join(others).removeprefix("=").strip()
        return vars(options) | ({value.name: value.from_text(text)} if text else {})

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        for argument in self.arguments:
            argument.add_to(parser)

    def answer(self, result: Result) -> Answer:
        answer = Answer(status="done", message="")
        answer.update({**result, **self.summarize(result)})  # type: ignore[typeddict-item]
        return answer


def _check_text(value: object) -> None:
    if not isinstance(value, (str, type(None))):
        raise ValueError('"name" must be a string')


_CONFIRMED = Words("pids", "the pids that the user confirmed", "PID", int, required=True)

ON = Option("on", "do it in the workers of this Dask client", "CLIENT")
TIMEOUT = Option("timeout", "give up after this long, as in 30m or 2h", "TIME")

_TABLE = (
    Command(
        "limit",
        "cap each framework on each GPU",
        (
            Value("limit", check=parse_limit),
            Flag("children", "also each Python process below this kernel"),
            ON,
        ),
        run=settings.limit,
        usage="[0.7|70%|8GB|off] [--children]",
        permission="execute",
        summarize=settings.summarize,
    ),
    Command(
        "growth",
        "take memory on demand",
        (Value("on", parse_switch),),
        run=settings.growth,
        usage="[on|off]",
    ),
    Command(
        "use",
        "choose the GPUs",
        (Value("gpus", lambda text: text.strip("[]()")),),
        run=selection.use,
        usage="[1|0,2|auto|none]",
    ),
    Command(
        "why",
        "what holds this kernel's memory, or one variable's",
        (Value("name", check=_check_text),),
        run=parts.explain,
        changes=False,
        usage="[NAME]",
        permission="execute",
        with_causes=True,
    ),
    Command(
        "free",
        "give it back",
        (
            Words("names", "the variables or paths to release", "PATH"),
            Flag("all", "also outputs and tracebacks"),
            Carried("targets"),
            ON,
        ),
        run=releasing.free,
        usage="[--all] [PATH ...]",
        event="free",
        permission="execute",
    ),
    Command(
        "park",
        "move the tensors to RAM until the next cell",
        run=parking.park,
        event="park",
        usage="",
        permission="execute",
    ),
    Command(
        "unpark",
        "bring them back now",
        (Flag("wait", "wait until the GPU has room"),),
        run=parking.unpark,
        usage="[--wait]",
        permission="execute",
    ),
    Command(
        "save",
        "write parked weights to a new file",
        (Words("words", "a variable and a file", "NAME FILE"),),
        run=parking.save,
        usage="NAME FILE",
    ),
    Command(
        "history",
        "which cell took the memory",
        run=history.history,
        changes=False,
        usage="",
        permission="execute",
        any_thread=True,
    ),
    Command(
        "trace",
        "also record which line took it",
        (Value("on", parse_switch),),
        run=history.trace,
        usage="[on|off]",
    ),
    Command("trim", "release the caches and nothing else", run=releasing.trim, event="free"),
    Command(
        "wait",
        "wait until a GPU has this much free",
        (Value("size"), TIMEOUT),
        usage="SIZE [--timeout TIME]",
    ),
    Command(
        "run",
        "run a command under a limit, on chosen GPUs, or once there is room",
        (
            Option("limit", "cap each of its Python processes, as in 8GB or 50%%", "AMOUNT"),
            Option("use", "the GPUs, as in 0,1 or auto", "GPUS"),
            Option("wait", "first wait until this much is free", "SIZE"),
            TIMEOUT,
        ),
    ),
    Command("watch", "who holds GPU memory, live and with buttons", changes=False, usage=""),
    Command(
        "kill",
        "stop other holders",
        (
            Words("pids", "any pid of a holder", "PID", int),
            Flag("strays", "every stray that is not working"),
            Flag("yes", "do not ask"),
            Flag("force", "also a live server's kernel"),
        ),
        usage="PID ... | --strays",
    ),
    Command(
        "doctor",
        "check the set-up",
        (Flag("allocate", "also allocate in each framework"),),
        changes=False,
        usage="[--allocate]",
    ),
    Command(
        "restart",
        "restart a kernel",
        (_CONFIRMED,),
        permission="write",
    ),
    Command(
        "stop",
        "end a holder",
        (_CONFIRMED, Flag("bulk", "only if it is an idle stray")),
        permission="write",
    ),
)
COMMANDS = {command.name: command for command in _TABLE}
