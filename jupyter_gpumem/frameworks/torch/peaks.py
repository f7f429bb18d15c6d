"""The exact peak of a stretch of time, from the allocator's trace, with no counter reset."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.sizes import MIB

_ROUNDING = 512


def since(
    segments: Sequence[Mapping[str, Any]], trace: Sequence[Mapping[str, Any]], start: float
) -> int:
    """It goes back from today's blocks, and undoes each event since `start`."""
    blocks = (b for each in segments for b in each["blocks"] if b["state"] == "active_allocated")
    sizes = {block["address"]: block["size"] for block in blocks}
    ends = [each["address"] + each["total_size"] for each in segments]
    edges, peak = sorted([*sizes, *ends]), sum(sizes.values())
    total, always_splits = peak, any(each.get("is_expandable") for each in segments)
    for event in reversed(trace):
        if event["time_us"] < start * 1e6:
            break
        action, address, size = event["action"], event.get("addr", 0), event["size"]
        if action == "alloc" and address in sizes:
            total -= sizes.pop(address)
            del edges[bisect.bisect_left(edges, address)]
        elif action == "segment_free":
            bisect.insort(edges, address + size)
        elif action == "segment_alloc" and address + size in edges:
            edges.remove(address + size)
        elif action == "free_requested":
            size = -(-size // _ROUNDING) * _ROUNDING
            position = bisect.bisect_right(edges, address)
            room = edges[position] - address if position < len(edges) else size
            # The trace has the request. A large block also has a rest that is too small to split.
            is_whole = size > MIB and 0 <= room - size <= MIB and not always_splits
            sizes[address] = room if is_whole else size
            edges.insert(position, address)
            total += sizes[address]
            peak = max(peak, total)
    return int(peak)
