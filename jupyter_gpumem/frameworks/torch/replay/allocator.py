"""A model of PyTorch's caching allocator: its rounding, best fit, splitting and merging."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping
from typing import Any

from ....core.sizes import MIB

_ROUNDING, _SMALL, _SEGMENT, _MEDIUM, _MEDIUM_SEGMENT = 512, MIB, 2 * MIB, 10 * MIB, 20 * MIB


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Block:
    __slots__ = ("address", "after", "before", "is_free", "is_small", "size")

    def __init__(self, address: int, size: int, is_small: bool) -> None:
        self.address, self.size, self.is_small, self.is_free = address, size, is_small, False
        self.before: Block | None = None
        self.after: Block | None = None


class Allocator:
    def __init__(
        self, segments: Iterable[Mapping[str, Any]], capacity: int, *, rising: bool = True
    ) -> None:
        """From `memory_snapshot()`. `rising` is the order of new segments' addresses."""
        self.capacity, self.reserved, self.allocated, self.peak = capacity, 0, 0, 0
        self.at_start: dict[int, Block] = {}  # the blocks in use, by address
        self._pools: tuple[list[Any], list[Any]] = [], []  # free blocks by size: large, and small
        self._edge, self._direction = (1 << 60, 1) if rising else (0, -1)
        for segment in segments:
            self._adopt(segment)

    def _adopt(self, segment: Mapping[str, Any]) -> None:
        address, before = segment["address"], None
        # Only the default stream's blocks, outside any custom pool, can be used again.
        is_usable = not segment["stream"] and not any(segment.get("segment_pool_id", ()))
        self.reserved += segment["total_size"]
        for each in segment["blocks"]:
            block = Block(address, each["size"], segment["segment_type"] == "small")
            if before:
                before.after, block.before = block, before
            if each["state"] == "inactive" and is_usable:
                self._list(block)
            else:
                self.at_start[address] = block
                self.allocated += block.size
            address, before = address + block.size, block

    def _list(self, block: Block) -> None:
        block.is_free = True
        bisect.insort(self._pools[block.is_small], (block.size, block.address, block))

    def _unlist(self, block: Block) -> None:
        pool = self._pools[block.is_small]
        del pool[bisect.bisect_left(pool, (block.size, block.address))]
        block.is_free = False

    def allocate(self, size: int) -> Block | None:
        size = _round_up(size, _ROUNDING)
        is_small = size <= _SMALL
        pool = self._pools[is_small]
        if (index := bisect.bisect_left(pool, (size,))) < len(pool):
            block: Block | None = pool.pop(index)[2]
        else:
            block = self._new_segment(size, is_small)
        if block is None:
            return None
        block.is_free, rest = False, block.size - size
        if rest >= _ROUNDING if is_small else rest > _SMALL:
            tail = Block(block.address + size, rest, is_small)
            tail.before, tail.after = block, block.after
            if block.after:
                block.after.before = tail
            block.after, block.size = tail, size
            self._list(tail)
        self.allocated += block.size
        self.peak = max(self.peak, self.allocated)
        return block

    def _new_segment(self, size: int, is_small: bool) -> Block | None:
        size = _MEDIUM_SEGMENT if _SMALL < size < _MEDIUM else _round_up(size, _SEGMENT)
        if self.reserved + size > self.capacity:
            self.empty_cache()
        if self.reserved + size > self.capacity:
            return None
        self.reserved += size
        self._edge += self._direction << 40
        return Block(self._edge, size, is_small)

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        if (before := block.before) and before.is_free:
            self._unlist(before)
            block.address, block.size = before.address, block.size + before.size
            block.before = before.before
            if block.before:
                block.before.after = block
        if (after := block.after) and after.is_free:
            self._unlist(after)
            block.size, block.after = block.size + after.size, after.after
            if block.after:
                block.after.before = block
        self._list(block)

    def empty_cache(self) -> None:
        for pool in self._pools:
            self.reserved -= sum(size for size, _, b in pool if not (b.before or b.after))
            pool[:] = [each for each in pool if each[2].before or each[2].after]


class Sum(Allocator):
    """With expandable segments there are no holes to speak of, so the sizes only add up."""

    def allocate(self, size: int) -> Block | None:
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        return Block(0, size, False) if self.allocated <= self.capacity else None

    def free(self, block: Block) -> None:
        self.allocated -= block.size
