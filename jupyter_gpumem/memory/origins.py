"""The line that made each part of `why`."""

from __future__ import annotations

import heapq
from collections.abc import Collection

from ..core import faults
from ..frameworks.capabilities.tracing import Stacks
from .lines import Lines
from .search import Search
from .walk import Key

_MOST_ARRAYS = 300  # of those that are asked one by one, largest first


class Origins:
    def __init__(self, search: Search) -> None:
        self._lines, walker = Lines(search.shell), search.walker
        self._stacks: Stacks = {}
        for framework in walker.array_types:
            own = (
                (block[:2], (block.bytes, array))
                for array, blocks, _ in (
                    walker.arrays.values() if framework.tracer.asks_arrays else ()
                )
                for block in blocks
                if walker.kind(type(array)) is framework
            )
            with faults.contained(f"finding the origins of {framework.title}'s arrays"):
                largest = heapq.nlargest(_MOST_ARRAYS, own, key=lambda each: each[1][0])
                self._stacks.update(framework.tracer.stacks(dict(largest)))

    def of(self, keys: Collection[Key]) -> str | None:
        """The line that made most of those of these blocks that have one."""
        found = (self._stacks[key] for key in keys if key in self._stacks) if self._stacks else ()
        return next((origin for origin, _ in self._lines.split(found) if origin), None)

    def of_the_rest(self, ordinal: int, named: Collection[Key]) -> list[tuple[str | None, int]]:
        rest = (
            each for key, each in self._stacks.items() if key[0] == ordinal and key not in named
        )
        return self._lines.split(rest)
