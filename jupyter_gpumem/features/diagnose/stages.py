"""What the earlier lines of a cell or a function have left, and the failed lines do not use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...core import remedies
from ...core.messages import Finding, Step
from ...core.sizes import MIB, format_bytes
from ...memory.walk import Key
from ..park import reach
from .call import FailedCall, Frame, finding, owned
from .loops import Loops

NOTABLE = 16 * MIB
_QUOTED = 32  # characters of a line


class Stage(NamedTuple):
    frame: Frame
    loops: Loops
    unused: dict[str, set[Key]]  # by variable
    names: list[str]  # those that share nothing with the failed lines, the largest first
    bytes: int  # that those hold
    reached: dict[str, set[Key]]  # by each of a function's locals, also through a graph

    def finding(self, left: Mapping[str, list[Step]]) -> Finding:
        """A rerun makes these values again, so what releases them goes into the code."""
        where = "this cell" if self.frame.is_cell else f"{self.frame.function}()"
        summary = (
            f"{format_bytes(self.bytes)} is held by {remedies.listed(self.names, most=3)}, "
            f"from earlier in {where}, which line {self.loops.start} does not use"
        )
        # IPython does not count a cell's leading blank lines, and an editor does.
        text = self.loops.first_line.strip()
        line = f"that line ({text if len(text) <= _QUOTED else text[:_QUOTED] + '…'})"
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
            return self._edit_of_a_function()
        steps = [each for name in self.names for each in left.get(name, ())]
        remedy = remedies.from_steps(steps)
        return (remedy["lines"], []) if steps and not remedy["loses"] else ([], self.names)

    def _edit_of_a_function(self) -> tuple[list[str], list[str]]:
        """Not `del`, which fails if a name is unbound, and breaks a later `del`."""
        dead = self.loops.earlier - self.loops.later - self.loops.needed
        keys = set().union(*(self.unused[name] for name in self.names))
        holders = {name: each & keys for name, each in self.reached.items() if each & keys}
        kept = set().union(*(holders[name] for name in holders.keys() - dead))
        dropped = sorted(name for name in holders.keys() & dead if holders[name] - kept)
        moved = [name for name in self.names if name not in dropped]
        return [" = ".join([*dropped, "None"])] * bool(dropped), moved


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
        roots = {name: call.walk(variables[name]) for name in own.earlier & variables.keys()}
        for name, root in roots.items():
            # What is needed only after a model's passes, as a test set is, can wait in RAM.
            if name in own.later and (root.graphs or call.passed.depth is None):
                starts.append(variables[name])
            elif size(keys := owned(root).keys() & made.keys()) >= NOTABLE:
                held[name] = keys
        if not held or (used := call.through_code(starts)) is None:
            continue
        names = [name for name, keys in held.items() if used.isdisjoint(keys)]
        names.sort(key=lambda name: (-size(held[name]), name))
        unused = {n: keys - used for n, keys in held.items() if n in names or n not in own.later}
        unused = {name: keys for name, keys in unused.items() if keys}
        roots |= {name: call.walk(v) for name, v in frame.names.items() if name not in roots}
        reached = {name: set(roots[name].blocks) for name in frame.names}
        total = size(set().union(*(held[name] for name in names)))
        yield Stage(frame, own, unused, names, total, reached)
