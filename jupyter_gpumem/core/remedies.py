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
    losses = list(dict.fromkeys(each["loses"] for each in distinct if each["loses"]))
    button = Button(command="free", holder=None, body=body) if can_click else None
    remedy = make(*lines, comment=comment, loses=listed(losses, most=40), button=button)
    return remedy | {"drops_traceback": True}


def after_restart(line: str, comment: str = "", holder: str | None = None) -> Remedy:
    """A line that helps only in a new kernel."""
    button = Button(command="restart", holder=holder, body={})
    remedy = make(line, comment=comment, loses="all its variables, in the restart", button=button)
    return remedy | {"drops_traceback": holder is None}


def make(*lines: str, comment: str = "", loses: str = "", button: Button | None = None) -> Remedy:
    return Remedy(
        remedy="  ".join(filter(None, ["\n".join(lines), comment and f"# {comment}"])),
        lines=list(lines),
        comment=comment,
        loses=loses,
        button=button,
        drops_traceback=False,
    )


def typed(remedy: Remedy) -> str:
    """A remedy within a sentence, with what it loses."""
    loses = f", which loses {remedy['loses']}" if remedy["loses"] else ""
    return quoted(remedy) + loses


def quoted(remedy: Remedy) -> str:
    return ", then ".join(f"`{line}`" for line in remedy["lines"])


def listed(names: list[str], *, most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def who_holds(gpu: Gpu) -> list[str]:
    """A phrase for each other holder and child process on a GPU, largest first."""
    holders = sorted(gpu["others"] + gpu["workers"], key=lambda h: -h["bytes"])
    return [f"{each['name']} holds {format_bytes(each['bytes'])}" for each in holders]
