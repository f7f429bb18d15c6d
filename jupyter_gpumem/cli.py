"""The terminal command, `jupyter gpumem`. It needs no server."""

from __future__ import annotations

import argparse
import functools
import io
import json
import os
import sys
import time
from collections.abc import Callable, Sequence

from . import policy
from .commands import COMMANDS, TIMEOUT
from .core.sizes import join_duration
from .core.text import snapshot_text
from .features.doctor import checks
from .features.stop import kill
from .features.wait import launch
from .machine.processes.scanner import SHORTEST_INTERVAL
from .machine.readings import Viewer
from .monitor.monitor import Monitor

_WATCH_SECONDS = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jupyter gpumem",
        description="Show who holds GPU memory, by notebook and job.",
        epilog="Exit status: 0 done, 1 failed, 2 usage, 3 refused.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print the snapshot as a line of JSON")
    parser.add_argument("--watch", action="store_true", help="repeat until interrupted")
    commands = parser.add_subparsers(dest="command")
    for name in _COMMANDS:
        command = COMMANDS[name]
        own = commands.add_parser(name, help=command.help, allow_abbrev=False)
        command.add_arguments(own)
        if name == "run":
            own.add_argument("program", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    return parser


def _say(text: str) -> None:
    print(text, flush=True)


def _confirm() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        _say("There is no terminal to ask in; pass --yes to go ahead.")
        return False
    return kill.ask()


def _show(monitor: Monitor, *, as_json: bool, watch: bool) -> int:
    snapshot = monitor.snapshot()
    if any(holder.stray for holder in snapshot.holders):  # to tell whether it is working
        time.sleep(SHORTEST_INTERVAL)
        snapshot = monitor.snapshot()
    while True:
        if as_json:
            _say(json.dumps(policy.offer(snapshot).to_dict()))
        else:
            clear = _CLEAR_SCREEN if watch and sys.stdout.isatty() else ""
            _say(clear + snapshot_text(snapshot))
        if not watch:
            return kill.DONE
        time.sleep(_WATCH_SECONDS)
        snapshot = monitor.snapshot()


def _doctor(monitor: Monitor, *, allocate: bool) -> int:
    findings = checks.diagnose(monitor, allocate=allocate)
    _say(checks.report(findings))
    return kill.FAILED if any(each.level == checks.PROBLEM for each in findings) else kill.DONE


_COMMANDS: dict[str, Callable[..., int]] = {
    "kill": functools.partial(kill.kill, say=_say, confirm=_confirm),
    "doctor": _doctor,
    "wait": launch.wait,
    "run": launch.run,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = list(sys.argv[1:] if arguments is None else arguments)
    if getattr(parser.parse_known_args(given)[0], "timeout", None):  # ours, and not a program's
        given = join_duration(given, f"--{TIMEOUT.name}")
    options = parser.parse_args(given)
    if options.command and (options.json or options.watch):
        parser.error(f"--json and --watch do not go with {options.command}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    monitor = Monitor(Viewer(os.getpid()))
    try:
        if options.command is None:
            return _show(monitor, as_json=options.json, watch=options.watch)
        own = {k: v for k, v in vars(options).items() if k not in ("command", "json", "watch")}
        return _COMMANDS[options.command](monitor, **own)
    except ValueError as error:
        parser.error(str(error))
    except TimeoutError as error:
        print(f"jupyter gpumem: {error}", file=sys.stderr)
        return kill.FAILED
    except KeyboardInterrupt:
        return kill.DONE if options.watch else kill.FAILED
    except BrokenPipeError:  # the reader has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return kill.DONE if options.command is None else kill.FAILED
