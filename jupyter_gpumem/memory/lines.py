"""From the stack of an allocation to the line of the user's cell, such as In[7]:3."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from ..core.shell import Shell
from ..frameworks.capabilities.tracing import Stack


def _blank_lines(text: str) -> int:
    """At the start, where IPython removes them."""
    return text[: len(text) - len(text.lstrip())].count("\n")


class Lines:
    def __init__(self, shell: Shell) -> None:
        self._counts: dict[str, int] = getattr(shell.compile, "_filename_map", {})
        self._inputs = shell.history_manager.input_hist_raw

    def of(self, stack: Stack) -> str | None:
        """The innermost line that is in a cell and the outermost, counted as the editor does."""
        found: list[tuple[int, int]] = []
        timed = 0  # %%time runs the cell's body as a file of its own
        for file, line in stack:
            if file.startswith("<timed "):
                timed = timed or line
            elif (count := self._counts.get(file)) is not None:
                text = self._inputs[count] if count < len(self._inputs) else ""
                line += _blank_lines(text)
                if timed and text.lstrip().startswith("%%"):
                    line += _blank_lines(text.lstrip().partition("\n")[2]) + timed
                    timed = 0
                is_a_magic = "".join(text.splitlines()[line - 1 : line]).lstrip().startswith("%%")
                found += [] if found and is_a_magic else [(count, line)]
        places = dict.fromkeys(f"In[{count}]:{line}" for count, line in found[:1] + found[-1:])
        return " via ".join(places) or None

    def split(self, blocks: Iterable[tuple[int, Stack]]) -> list[tuple[str | None, int]]:
        """The bytes of each line, largest first."""
        sizes: collections.Counter[str | None] = collections.Counter()
        for size, stack in blocks:
            sizes[self.of(stack)] += size
        return sizes.most_common()
