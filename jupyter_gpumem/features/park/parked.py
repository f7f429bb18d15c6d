"""What is parked, and the two moves. Each is all or nothing.

A storage is listed here from before its first swap until after its last, and its own state says
how far it has come. So whatever stops a move, the next restore can finish it.
"""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...core.progress import Progress
from ...core.sizes import MIB, format_bytes
from ...frameworks import Mover, Slot
from ...frameworks.base import Framework
from . import ram

_CHUNK = 64 * MIB  # an interrupt and the progress line wait for one copy
_ALIGNMENT = 64
_SPARE_RAM = 256 * MIB  # for the kernel to go on with


class Batch(NamedTuple):
    arena: ram.Arena
    slots: list[Slot]


class NoRoomError(Exception):
    def __init__(self, ordinal: int, needed: int, *, capped: bool) -> None:
        self.ordinal, self.needed, self.capped = ordinal, needed, capped


def _to_the_end(step: Callable[[], None]) -> None:
    """Put off an interrupt until a step, which can be repeated, is complete."""
    interrupted = False
    while True:
        try:
            step()
            break
        except KeyboardInterrupt:
            interrupted = True
    if interrupted:
        raise KeyboardInterrupt


class ParkedStorages:
    def __init__(self, frameworks: list[Framework]) -> None:
        self.progress = Progress()
        self._frameworks = frameworks
        self._batches: list[Batch] = []
        self._lock = threading.RLock()  # a subshell's cell can start during a move
        self.mover: Mover  # from the first park on

    def __bool__(self) -> bool:
        return bool(self._batches)

    @property
    def slots(self) -> list[Slot]:
        return [slot for batch in self._batches for slot in batch.slots]

    @property
    def bytes(self) -> int:
        return sum(slot.bytes for slot in self.slots)

    def by_gpu(self) -> collections.Counter[int]:
        """The bytes that each GPU needs for a restore, by CUDA's number."""
        sizes = collections.Counter[int]()
        for slot in self.slots:
            sizes[slot.ordinal] += slot.bytes if slot.spare is None else 0
        return sizes

    def park(self) -> dict[str, int]:
        """Return the bytes that stay, by reason. A ValueError is a refusal."""
        with self._lock:
            for slot in self.slots:
                if slot.spare is not None:  # from a broken move; the search must not park a spare
                    self.mover.put_back(slot)
            self.sweep()
            self.mover = mover = Mover(self._frameworks)
            with mover.working():
                slots, skipped = mover.find()
                if slots:
                    self._move_out(Batch(_arena_for(slots), slots))
                mover.release()
            return skipped

    def _move_out(self, batch: Batch) -> None:
        mover = self.mover

        def undo() -> None:
            for slot in batch.slots:
                mover.put_back(slot)
            self._batches = [each for each in self._batches if each is not batch]

        def let_go() -> None:
            for slot in batch.slots:
                slot.spare = None

        try:
            self._batches = [*self._batches, batch]
            for slot in batch.slots:
                mover.take_away(slot)
            mover.synchronize()
            for slot, start, end in self._chunks("Parking", batch.slots):
                mover.copy_out(slot, start, end)
        except BaseException:
            _to_the_end(undo)
            raise
        _to_the_end(let_go)

    def restore(self) -> None:
        with self._lock:
            self.sweep()
            if self:
                with self.mover.working():
                    self._move_in()

    def check_room(self) -> None:
        """A restore that is bound to fail would take a neighbour's room for a moment."""
        for ordinal, needed in self.by_gpu().items():
            free, under_cap = self.mover.room(ordinal)
            if under_cap is not None and needed > under_cap:
                raise NoRoomError(ordinal, needed, capped=True)
            if needed > free:
                raise NoRoomError(ordinal, needed, capped=False)

    def _move_in(self) -> None:
        self.check_room()
        mover, slots, fresh = self.mover, self.slots, dict[Slot, Any]()
        in_ram = [slot for slot in slots if slot.spare is None]

        def put_back() -> None:
            for slot in slots:
                slot.spare = fresh.get(slot, slot.spare)
                mover.put_back(slot)
            self._batches = []

        try:
            mover.allocate(in_ram, fresh)
            for slot, start, end in self._chunks("Unparking", in_ram):
                mover.copy_in(slot, fresh[slot], start, end)
            mover.synchronize()
        except BaseException as error:
            fresh.clear()
            mover.empty_cache()
            if isinstance(error, MemoryError) and error.args and error.args[0] in self.by_gpu():
                free, under_cap = mover.room(ordinal := error.args[0])
                capped = under_cap is not None and under_cap < free
                raise NoRoomError(ordinal, self.by_gpu()[ordinal], capped=capped) from None
            raise
        _to_the_end(put_back)

    def _chunks(self, verb: str, slots: list[Slot]) -> Iterator[tuple[Slot, int, int]]:
        done, total = 0, format_bytes(sum(slot.bytes for slot in slots))
        for slot in slots:
            for start in range(0, slot.bytes, _CHUNK):
                if self.progress.is_due():
                    self.progress.say(f"{verb}: {format_bytes(done + start)} of {total}")
                yield slot, start, min(start + _CHUNK, slot.bytes)
            done += slot.bytes

    def sweep(self) -> None:
        """Forget the storages that the user has deleted, and any that a broken move left home."""
        with self._lock:
            for batch in self._batches:
                for slot in batch.slots:
                    if not slot.is_away:
                        self.mover.put_back(slot)
                kept = [s for s in batch.slots if s.is_away and not self.mover.is_deleted(s)]
                if len(kept) < len(batch.slots):
                    batch.slots[:] = kept
                    batch.arena.keep_only([(slot.address, slot.bytes) for slot in kept])
            self._batches = [batch for batch in self._batches if batch.slots]


def _arena_for(slots: list[Slot]) -> ram.Arena:
    sizes = (-(-slot.bytes // _ALIGNMENT) * _ALIGNMENT for slot in slots)
    *offsets, size = itertools.accumulate(sizes, initial=0)
    try:
        room, where = ram.available()
        if size + _SPARE_RAM > room:
            raise ValueError(
                f"parking needs {format_bytes(size + _SPARE_RAM)} of RAM, and only "
                f"{format_bytes(max(0, room))} is available {where}"
            )
        arena = ram.Arena(size)
    except OSError as error:
        raise ValueError(f"{format_bytes(size)} of RAM cannot be had: {error}") from None
    for slot, offset in zip(slots, offsets):
        slot.address = arena.address + offset
    return arena
