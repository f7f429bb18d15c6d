"""The terminal command, `jupyter gpumem`. It needs no server."""

from __future__ import annotations

import argparse
import functools
import io
import json
import os
import sys
import time
from collections.abc import Sequence

from . import policy
from .commands import COMMANDS
from .core.arguments import TIMEOUT
from .core.sizes import join_duration
from .core.terminal import DONE, FAILED
from .machine.processes.scanner import SHORTEST_INTERVAL
from .machine.readings import Viewer
from .monitor import remote
from .monitor.monitor import Monitor
from .monitor.text import snapshot_text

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
    for command in COMMANDS.values():
        if command.terminal:
            own = commands.add_parser(command.name, help=command.help, allow_abbrev=False)
            command.parser(own).set_defaults(work=command.terminal)
        elif command.by_pid:
            own = commands.add_parser(command.name, help=f"in a kernel of yours, {command.help}")
            own.add_argument("pid", type=int, metavar="PID", help="any pid of that kernel")
            own.set_defaults(work=functools.partial(remote.run, command))
    return parser


def _say(text: str) -> None:
    print(text, flush=True)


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
            return DONE
        time.sleep(_WATCH_SECONDS)
        snapshot = monitor.snapshot()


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
        ours = ("command", "work", "json", "watch")
        return int(
            options.work(monitor, **{k: v for k, v in vars(options).items() if k not in ours})
        )
    except ValueError as error:
        parser.error(str(error))
    except TimeoutError as error:
        print(f"jupyter gpumem: {error}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return DONE if options.watch else FAILED
    except BrokenPipeError:  # the reader has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return DONE if options.command is None else FAILED
