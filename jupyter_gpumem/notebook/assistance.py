"""Help, Tab completion and suggestions for `%gpumem`, from the table of commands."""

from __future__ import annotations

import difflib
import re
from typing import Any

from ..commands import COMMANDS, Command
from ..core.arguments import Flag, Option, Words
from ..memory import paths, retained

HELP = ("help", "--help", "-h")
_WORDS = {"limit": ["off"], "growth": ["on", "off"], "trace": ["on", "off"]}
_WORDS["use"] = ["auto", "all", "none", "off"]
_SYNONYMS = {"stop": "kill", "clear": "free", "empty": "free", "release": "free"}


def subcommands() -> dict[str, Command]:
    return {name: each for name, each in COMMANDS.items() if each.usage is not None}


def _columns(rows: list[tuple[str, str]]) -> str:
    width = max(len(left) for left, _ in rows)
    return "\n".join(f"  {left:<{width}}  {right}" for left, right in rows)


def overview() -> str:
    rows = [
        ("%gpumem [--on CLIENT]", "who holds GPU memory"),
        *((f"%gpumem {each.name} {each.usage}", each.help) for each in subcommands().values()),
        ("%%gpumem", "a cell's change and peak"),
    ]
    return _columns(rows)


def help_on(name: str) -> str:
    if name not in subcommands():
        return f"{overview()}\n\n`%gpumem help limit` says more about one of them."
    command, rows = COMMANDS[name], []
    for each in command.arguments:
        if isinstance(each, Words):
            rows.append((each.metavar, each.help))
        elif isinstance(each, (Flag, Option)):
            rows.append((f"--{each.name} {getattr(each, 'metavar', '')}", each.help))
    summary = f"%gpumem {name} {command.usage}\n\n{command.help[0].upper()}{command.help[1:]}."
    return f"{summary}\n\n{_columns(rows)}" if rows else summary


def unknown(line: str, word: str) -> str:
    line, word = line[:200], word[:200]
    if word in _SYNONYMS:
        rest = line.removeprefix(word).strip() or ("PID" if word == "stop" else "")
        meant = f"{_SYNONYMS[word]} {rest}".strip()
        return f"there is no subcommand {word!r}; did you mean %gpumem {corrected(meant) or meant}?"
    if close := difflib.get_close_matches(word.lower(), subcommands(), n=1):
        return f"there is no subcommand {word!r}; did you mean {close[0]}?"
    if re.match(r"[.\d]", line):
        return f"{line!r} is not a subcommand; did you mean %gpumem limit {line}?"
    return f"there is no subcommand {word or line!r}; choose from {', '.join(subcommands())}"


def corrected(line: str) -> str | None:
    """A line that failed, with dashes before its flags and without a signal."""
    name, *words = line.split()
    flags = {each.name for each in COMMANDS[name].arguments if isinstance(each, Flag)}
    kept = (w for w in words if not (name == "kill" and re.fullmatch(r"-(\d\d?|[A-Z]+)", w)))
    meant = [f"--{word.lstrip('-')}" if word.lstrip("-") in flags else word for word in kept]
    return " ".join([name, *meant]) if meant != words else None


def complete(shell: Any, event: Any) -> list[str]:
    """IPython's hook. It keeps those that begin with the word at the cursor."""
    text = event.text_until_cursor
    words = text.split()[1 : None if text.endswith(" ") else -1]
    if not words or words == ["help"]:
        return [*subcommands(), *(() if words else ("help", "--on"))]
    variables = retained.variables(shell)
    if words[-1] == "--on":
        return [name for name, value in variables.items() if type(value).__name__ == "Client"]
    if words[0] not in subcommands():
        return []
    named = (each for each in COMMANDS[words[0]].arguments if isinstance(each, (Flag, Option)))
    found = [*_WORDS.get(words[0], ()), *(f"--{each.name}" for each in named), "--help"]
    if words[0] == "use":
        from . import local

        found += (str(gpu["index"]) for gpu in local.read_gpus(thorough=False))
    if words[0] in ("free", "why", "save"):
        owner = event.symbol.rpartition(".")[0]
        if owner and (place := paths.resolve(owner, variables)):
            return [owner + each for each in paths.Members().of(place.value) if each[0] == "."]
        found += (name for name in variables if not name.startswith("_"))
    return [each for each in found if each not in words]
