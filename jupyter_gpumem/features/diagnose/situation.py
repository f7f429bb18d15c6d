"""How much room there was when an allocation failed, on the GPU and under the allocator's cap."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.messages import Facts, Gpu, by_key
from ...core.sizes import MIB
from ...frameworks import POOLED

CONTEXT = 300 * MIB  # roughly, where the driver's figure has to be split
SLACK = 32 * MIB  # allocators round a request up, and their errors round the figures


class Situation:
    def __init__(self, facts: Facts, gpus: Sequence[Gpu]) -> None:
        self.facts, self.gpus = facts, list(gpus)
        known = by_key(self.gpus)
        self.visible = [known[key] for key in facts["visible"] if key in known]
        if facts["device"]:
            self.gpu = known.get(facts["device"])
        else:
            self.gpu = min(
                self.visible or self.gpus, key=lambda each: each["free"] or 0, default=None
            )
        gpu, allocated = self.gpu, facts["allocated"] or 0
        self.total = gpu["total"] - (gpu["reserved"] or 0) if gpu and gpu["total"] else math.inf
        self.free = facts["free"] if facts["free"] is not None else gpu["free"] if gpu else None
        self.requested = facts["requested"] or (0 if facts["device"] else CONTEXT)
        # What the driver lists for the kernel, beyond what the failed allocator counts.
        counted = allocated + (facts["cached"] or 0) - facts["released_since"]
        self.uncounted = max(0, (gpu["own"] or 0) - CONTEXT - counted) if gpu else 0
        cached = self.uncounted if facts["cached"] is None else facts["cached"]
        self.reserved = allocated + cached
        # A pool's free part is room. A cache's is not: it was emptied as far as it could be.
        reusable = cached if facts["framework"] in POOLED else 0
        cap = facts["cap"] or math.inf
        self.gpu_lacked = self.requested - reusable - (self.free or 0)
        self.cap_lacked = self.requested - reusable - (cap - self.reserved)
        self.lacked = max(self.gpu_lacked, self.cap_lacked, 1)
        self.capacity = min(cap, self.reserved + (self.free or 0))
        self.made = sum(facts["made"].values())
        # Only the failed request is known. The rest of the call may need any amount more.
        self.is_mid_step = self.made >= 2 * SLACK

    @property
    def gpu_had_room(self) -> bool:
        if self.free is None:
            return False
        return self.requested + SLACK < self.free if self.requested else self.free > self.total / 10

    @property
    def can_never_fit(self) -> bool:
        """Even if the call had this GPU to itself."""
        needed = self.made + sum(self.facts["uses"].values()) + self.requested
        return needed > self.total - CONTEXT
