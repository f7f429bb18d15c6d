"""What a kernel borrows from its server when it has not loaded the extension, or cannot."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping

from ..commands import COMMANDS, Result
from ..core import faults, words
from ..core.messages import FIGURES_SECONDS, Gpu
from ..core.shell import Shell

_WHILE_PARKED = ("unpark", "save", "free", "park")


def read_gpus(python: str, folder: str) -> list[Gpu]:
    """The driver's figures and the holders' names, from the server's own environment."""
    command = [python, "-E", "-m", "jupyter_gpumem.monitor", str(os.getpid())]
    with faults.contained("asking the server's environment for the driver's figures"):
        done = subprocess.run(
            command, cwd=folder, capture_output=True, timeout=2 * FIGURES_SECONDS, check=True
        )
        return list(json.loads(done.stdout))
    return []


def add_magic(shell: Shell, run: Callable[[str, Mapping[str, object]], Result]) -> None:
    """A parked kernel needs its ways out, also where its environment lacks the package."""

    def gpumem(line: str) -> None:
        try:
            name, _, rest = words.without_comment(line).partition(" ")
            if name not in _WHILE_PARKED:
                raise ValueError(
                    f"without jupyter_gpumem installed, %gpumem has only {', '.join(_WHILE_PARKED)}"
                )
            arguments = COMMANDS[name].from_line(rest)
            if arguments.pop("on", None):
                raise ValueError("--on needs jupyter_gpumem installed")
            result = run(name, arguments)
        except ValueError as error:
            raise sys.modules["IPython.core.error"].UsageError(str(error)) from None
        print(result["message"], *result.get("notes", ()), sep="\n")

    if not __name__.startswith("jupyter_gpumem.") and shell.find_line_magic("gpumem") is None:
        shell.register_magic_function(gpumem)
