"""The allocations of a few passes: at other batch sizes, over more passes, and in an allocator."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

from ....core.sizes import MIB
from .allocator import Allocator, Block

_REPEATS, _MOST_REPEATS = 4, 64
_PIECE = 16 * MIB  # of what later passes hold beyond the recorded ones
_MEDIUM_RATIO = 8  # the largest block is at least this many times a medium one


@dataclass
class Trace:
    """An event n allocates `sizes[n]`, and the event ~n frees it."""

    batch: float
    sizes: list[int] = field(default_factory=list)
    passes: list[list[int]] = field(default_factory=lambda: [[]])
    existing: dict[int, int] = field(default_factory=dict)  # the addresses of what is on the GPU
    # For scratch memory that is not linear in the batch: from its linear measure to its bytes.
    curves: dict[int, Callable[[int], int]] = field(default_factory=dict)
    workspaces: dict[bool, int] = field(default_factory=dict)  # by whether it is for backward
    remaining: int | None = None  # passes to come, each of which grows as the last one did
    extra: int = 0  # bytes that the passes after the recorded ones hold beside their own

    def finish(self) -> None:
        """Leave later events out, and sort the frees, whose order varies and has no effect."""
        self.passes = [list(_sorting_frees(each)) for each in self.passes if each]

    def between(self, other: Trace, batch: float) -> Trace:
        """Each size on the line through two traces that have the same passes, or on the power
        curve where it grows faster than the batch, as the scores of all pairs do."""
        share, ratio = (batch - self.batch) / (other.batch - self.batch), other.batch / self.batch
        power = math.log(batch / self.batch, ratio)
        sizes = [
            math.ceil(
                a * (b / a) ** power if b > 1.5 * a * ratio > 0 else max(0, a + (b - a) * share)
            )
            for a, b in zip(self.sizes, other.sizes)
        ]
        return replace(self, batch=batch, sizes=sizes)

    def size(self, n: int) -> int:
        return self.curves[n](self.sizes[n]) if n in self.curves else self.sizes[n]

    def kept_by_last_pass(self) -> int:
        return sum(self.size(n) if n >= 0 else -self.size(~n) for n in self.passes[-1])

    def medium_bytes(self) -> int:
        """What the last pass allocates in blocks that could be cut from its largest ones."""
        sizes = [self.size(n) for n in self.passes[-1] if n >= 0]
        most = max(sizes, default=0) // _MEDIUM_RATIO
        return sum(size for size in sizes if MIB < size <= most)

    def run(self, allocator: Allocator, released: Collection[int]) -> bool:
        """Whether it fits, with its last pass repeated."""
        for address in allocator.at_start.keys() & released:
            allocator.free(allocator.at_start.pop(address))
        if released:  # by `free`
            allocator.empty_cache()
        allocator.peak = allocator.allocated
        blocks: dict[int, Block] = {}
        for n, size in self._events():
            if n < 0:
                if block := blocks.pop(~n, None):
                    allocator.free(block)
            elif (block := allocator.at_start.pop(self.existing.get(n, -1), None)) or (
                size and (block := allocator.allocate(size))
            ):
                blocks[n] = block
            elif size:
                return False
        return True

    def _events(self) -> Iterator[tuple[int, int]]:
        yield from ((n, self.size(n) if n >= 0 else 0) for each in self.passes for n in each)
        if len(self.passes) < 2 or self.remaining == 0:
            return
        last, heirs, count = self.passes[-1], self._heirs(), len(self.sizes)
        made, before = ([n for n in each if n >= 0] for each in self.passes[:-3:-1])
        grows = self.remaining and len(made) == len(before)
        growth = {n: self.size(n) - self.size(m) for n, m in zip(made, before) if grows}
        repeats = min(self.remaining, _MOST_REPEATS) if self.remaining else _REPEATS
        unused = (repeats + 1) * count  # the first number that no repeat takes
        yield from ((unused + n, _PIECE) for n in range(self.extra // _PIECE))
        for repeat in range(1, repeats + 1):
            ahead = math.ceil((self.remaining or 0) * repeat / repeats)
            for n in last:
                if n >= 0:
                    yield n + repeat * count, self.size(n) + max(0, growth.get(n, 0)) * ahead
                elif made and ~n >= made[0]:
                    yield ~(~n + repeat * count), 0
                elif ~n in heirs:
                    yield ~(heirs[~n] + (repeat - 1) * count), 0

    def _heirs(self) -> dict[int, int]:
        """For what the last pass freed of earlier ones, what it left in their place."""
        last = set(self.passes[-1])
        gone = sorted(~n for n in last if n < 0 and ~n not in last)
        left = sorted(n for n in last if n >= 0 and ~n not in last)
        if len(gone) == len(left):
            return dict(zip(gone, left))
        by_size = collections.defaultdict(list)
        for n in reversed(left):
            by_size[self.sizes[n]].append(n)
        return {n: by_size[self.sizes[n]].pop() for n in gone if by_size[self.sizes[n]]}


def _sorting_frees(events: list[int]) -> Iterator[int]:
    frees: list[int] = []
    for n in events:
        if n < 0:
            frees.append(n)
        else:
            yield from (*sorted(frees), n)
            frees.clear()
    yield from sorted(frees)
