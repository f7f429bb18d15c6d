"""What the earlier lines of a cell or a function have left, and the failed lines do not use."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...core import remedies
from ...core.messages import Finding, Step
from ...core.sizes import MIB, format_bytes
from ...memory.walk import Key
from ..park import reach
from .call import FailedCall, Frame, finding, owned
from .loops import Loops

_NOTABLE = 16 * MIB


class Stage(NamedTuple):
    frame: Frame
    loops: Loops
    unused: dict[str, set[Key]]  # by variable
    names: list[str]  # those that share nothing with the failed lines, the largest first
    bytes: int  # that those hold

    def finding(self, left: Mapping[str, list[Step]]) -> Finding:
        """A rerun makes these values again, so what releases them goes into the code."""
        where = "this cell" if self.frame.is_cell else f"{self.frame.function}()"
        summary = (
            f"{format_bytes(self.bytes)} is held by {remedies.listed(self.names, most=3)}, "
            f"from earlier in {where}, which line {self.loops.start} does not use"
        )
        # IPython does not count a cell's leading blank lines, and an editor does.
        line = f"that line ({textwrap.shorten(self.loops.first_line, 32, placeholder=' …')})"
        lines, moved = self._edit(left)
        code = " and ".join(f"`{each}`" for each in lines)
        advice = f"Put {code} before {line}." if lines else ""
        if moved:
            start = " Also" if lines else f"Before {line},"
            advice += f"{start} move {remedies.listed(moved)} to RAM, until it is needed again."
        return finding("earlier-lines", self.bytes, summary, advice) | {"is_passing": True}

    def _edit(self, left: Mapping[str, list[Step]]) -> tuple[list[str], list[str]]:
        """The lines that lose nothing, and the variables that have no such line."""
        if not self.frame.is_cell:
            dead = [name for name in self.names if name not in self.loops.later]
            return [f"del {', '.join(dead)}"] * bool(dead), [n for n in self.names if n not in dead]
        steps = [each for name in self.names for each in left.get(name, ())]
        remedy = remedies.from_steps(steps)
        return (remedy["lines"], []) if steps and not remedy["loses"] else ([], self.names)


def find(call: FailedCall, made: dict[Key, int]) -> Iterator[Stage]:
    """`made` has the blocks that a rerun would make again."""

    def size(keys: set[Key]) -> int:
        return sum(made[key] for key in keys)

    for depth, frame in enumerate(call.frames):
        if not (made and frame.loops and reach.is_users(frame.module)):
            continue
        own, variables = frame.loops, frame.scope if frame.is_cell else frame.names
        starts = [frame.scope[name] for name in own.needed & frame.scope.keys()]
        starts += (value for inner in call.frames[depth + 1 :] for value in inner.names.values())
        held: dict[str, set[Key]] = {}
        for name in own.earlier & variables.keys():
            root = call.walk(variables[name])
            # What is needed only after a model's passes, as a test set is, can wait in RAM.
            if name in own.later and (root.graphs or call.passed.depth is None):
                starts.append(variables[name])
            elif size(keys := owned(root).keys() & made.keys()) >= _NOTABLE:
                held[name] = keys
        if not held or (used := call.through_code(starts)) is None:
            continue
        names = [name for name, keys in held.items() if used.isdisjoint(keys)]
        names.sort(key=lambda name: (-size(held[name]), name))
        unused = {n: keys - used for n, keys in held.items() if n in names or n not in own.later}
        unused = {name: keys for name, keys in unused.items() if keys}
        yield Stage(frame, own, unused, names, size(set().union(*map(held.__getitem__, names))))
