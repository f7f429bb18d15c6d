"""Putting the steps that release some memory into lines to paste, and into a button."""

from __future__ import annotations

from collections.abc import Iterable

from .messages import Button, Gpu, Remedy, Step
from .sizes import format_bytes

ALL = "--all"


def step(path: str | None, loses: str = "", code: str = "") -> Step:
    return Step(path=path, loses=loses, code=code, target="")


def from_steps(steps: Iterable[Step], comment: str = "") -> Remedy:
    """It ends in `%gpumem free`, which also hands the framework's cache back to the driver."""
    steps = list(steps)
    distinct = list({(each["path"], each["code"], each["loses"]): each for each in steps}.values())
    paths = list(dict.fromkeys(each["path"] for each in distinct if each["path"]))
    typed = dict.fromkeys(each["path"] for each in distinct if each["path"] and not each["code"])
    command = " ".join(["%gpumem free", *sorted(typed, key=lambda path: path != ALL)])
    lines = [*(each["code"] for each in distinct if each["code"]), command]
    body = {
        "names": [path for path in paths if path != ALL],
        "all": ALL in paths,
        "targets": list(dict.fromkeys(each["target"] for each in steps if each["target"])),
    }
    can_click = all(each["path"] is not None for each in distinct)
    return Remedy(
        remedy="\n".join(lines) + (f"  # {comment}" if comment else ""),
        loses=listed(
            list(dict.fromkeys(each["loses"] for each in distinct if each["loses"])), most=40
        ),
        button=Button(command="free", holder=None, body=body) if can_click else None,
    )


def after_restart(line: str, holder: str | None = None) -> Remedy:
    """A line that helps only in a new kernel."""
    return Remedy(
        remedy=line,
        loses="all its variables, in the restart",
        button=Button(command="restart", holder=holder, body={}),
    )


def none(advice: str = "") -> Remedy:
    return Remedy(remedy=advice, loses="", button=None)


def typed(remedy: Remedy) -> str:
    """A remedy within a sentence, with what it loses."""
    lines = [line.partition("  #")[0] for line in remedy["remedy"].splitlines()]
    loses = f", which loses {remedy['loses']}" if remedy["loses"] else ""
    return ", then ".join(f"`{line}`" for line in lines) + loses


def listed(names: list[str], *, most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def who_holds(gpu: Gpu) -> list[str]:
    """A phrase for each other holder and child process on a GPU, largest first."""
    holders = sorted(gpu["others"] + gpu["workers"], key=lambda h: -h["bytes"])
    return [f"{each['name']} holds {format_bytes(each['bytes'])}" for each in holders]
