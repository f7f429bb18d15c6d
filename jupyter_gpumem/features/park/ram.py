"""How much RAM this process may still take, and a block of it that goes back page by page."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ...core.threads import start_thread

_POPULATE_WRITE, _STRIDE = 23, 256 << 20  # Linux before 5.14 refuses it, which only costs time
# For version 2 and version 1: the folder, the limit, the usage, and the cache that can be evicted.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _figure(path: Path, name: str) -> int:
    match = re.search(rf"(?m)^{name}:?\s+(\d+)", path.read_text())
    return int(match[1]) if match else 0


def available(root: Path = Path("/")) -> tuple[int, str]:
    """The bytes, and whose limit that is. OSError except on Linux."""
    machine = _figure(root / "proc/meminfo", "MemAvailable") * 1024
    limits = ((room, "under this container's limit") for room in _under_cgroups(root))
    return min([(machine, "on this machine"), *limits])


def _under_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUPS.keys() & controllers.split(","):
            mount, limit, usage, cache = _CGROUPS[controller]
            own = PurePosixPath(group.lstrip("/"))
            for each in (own, *own.parents):  # a container sees its own group as the top one
                folder = root / "sys/fs/cgroup" / mount / each
                with contextlib.suppress(OSError, ValueError):  # no such group, or "max"
                    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    yield room + _figure(folder / "memory.stat", cache)


class Arena:
    """Not malloc's memory, which keeps much of what is freed."""

    def __init__(self, size: int) -> None:
        self._map = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        with contextlib.suppress(OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self._populating = start_thread("gpumem-ram", self._populate)

    def _populate(self) -> None:
        """Page faults cost more than the copy, so take them ahead of it, without the GIL."""
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        for start in range(0, len(self._map), _STRIDE):
            madvise(self.address + start, min(_STRIDE, len(self._map) - start), _POPULATE_WRITE)

    def keep_only(self, ranges: list[tuple[int, int]]) -> None:
        """Give back every whole page outside these addresses and sizes, which are in order."""
        self._populating.join()
        position = 0
        for address, size in (*ranges, (self.address + len(self._map), 0)):
            first = -(-position // mmap.PAGESIZE) * mmap.PAGESIZE
            last = (address - self.address) // mmap.PAGESIZE * mmap.PAGESIZE
            if last > first:
                self._map.madvise(mmap.MADV_DONTNEED, first, last - first)
            position = address - self.address + size
