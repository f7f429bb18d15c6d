"""What the earlier lines of a cell or a function have left, and the failed lines do not use."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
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
    names: list[str]  # the largest first
    sizes: dict[Key, int]

    @property
    def bytes(self) -> int:
        return sum(self.sizes.values())

    def finding(self, steps: list[Step]) -> Finding:
        """A rerun makes these values again, so the `steps` that release them go into the code."""
        where = "this cell" if self.frame.is_cell else f"{self.frame.function}()"
        summary = (
            f"{format_bytes(self.bytes)} is held by {remedies.listed(self.names, most=3)}, "
            f"from earlier in {where}, which line {self.loops.start} does not use"
        )
        # IPython does not count a cell's leading blank lines, and an editor does.
        line = f"that line ({textwrap.shorten(self.loops.first_line, 32, placeholder=' …')})"
        advice = f"Before {line}, move that to RAM, or delete it with del."
        if steps and not (remedy := remedies.from_steps(steps))["loses"]:
            advice = f"Put {remedies.typed(remedy)} before {line}."
        return finding("earlier-lines", self.bytes, summary, advice) | {"is_passing": True}


def largest(call: FailedCall, made: dict[Key, int]) -> Stage | None:
    """`made` has the blocks that a rerun would make again."""
    return max(_stages(call, made), key=lambda each: each.bytes, default=None)


def _stages(call: FailedCall, made: dict[Key, int]) -> Iterator[Stage]:
    for depth, frame in enumerate(call.frames):
        if not (frame.loops and frame.loops.earlier and reach.is_users(frame.module)):
            continue
        own, variables = frame.loops, frame.scope if frame.is_cell else frame.names
        # Parking does no harm to what is needed only after a model's passes, as a test set is.
        can_wait = frame.is_cell and call.passed.depth is not None
        held: dict[str, set[Key]] = {}
        for name in own.earlier & variables.keys():
            root = call.walk(variables[name])
            keys = owned(root).keys() & made.keys()
            is_idle = name not in own.later or (can_wait and not root.graphs)
            if is_idle and sum(made[key] for key in keys) >= _NOTABLE:
                held[name] = keys
        starts = [frame.scope[name] for name in own.needed & frame.scope.keys()]
        starts += (value for inner in call.frames[depth + 1 :] for value in inner.names.values())
        used = call.through_code(starts) if held else None
        names = [name for name in held if used is not None and used.isdisjoint(held[name])]
        names.sort(key=lambda name: (-sum(made[key] for key in held[name]), name))
        if names:
            yield Stage(frame, own, names, {k: made[k] for name in names for k in held[name]})
