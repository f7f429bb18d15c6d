"""The cheapest set of actions that covers a shortfall, against the GPU and against any cap."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ...core.messages import CauseCode, Cost, Entry, Facts, Gpu, Remedy, by_key
from ...core.sizes import MIB
from ...frameworks import POOLED

CONTEXT = 300 * MIB  # roughly, where the driver's figure has to be split
TOLERANCE = 32 * MIB  # allocators round a request up, and their errors round the figures


class Action(NamedTuple):
    code: CauseCode
    bytes: int
    cost: int
    helps: Literal["both", "gpu", "cap"]
    summary: str = ""
    advice: str = ""  # in place of "Run" and the remedy's lines, which stand for {}
    remedy: Remedy | None = None
    entry: Entry | None = None  # for the kernel's own memory, in place of the words and the remedy
    holder: str = ""  # the id of a neighbour, for which a dearer action includes the cheaper


class Shortfall:
    """How much room the call lacked."""

    def __init__(self, facts: Facts, gpus: Sequence[Gpu]) -> None:
        self.facts, self.call, self.gpus, known = (
            facts,
            facts["call"],
            list(gpus),
            by_key(list(gpus)),
        )
        self.visible = [known[key] for key in facts["visible"] if key in known]
        fullest = min(self.visible or self.gpus, key=lambda each: each["free"] or 0, default=None)
        self.gpu = gpu = known.get(facts["device"]) if facts["device"] else fullest
        self.total = gpu["total"] - (gpu["reserved"] or 0) if gpu and gpu["total"] else math.inf
        self.free = facts["free"] if facts["free"] is not None else (gpu and gpu["free"]) or 0
        allocated, finding = facts["allocated"] or 0, self.call["finding"]
        # What the driver lists for the kernel, beyond what the failed allocator counts.
        counted = allocated + (facts["cached"] or 0) - facts["released_since"]
        self.uncounted = max(0, (gpu["own"] or 0) - CONTEXT - counted) if gpu else 0
        is_pool = facts["framework"] in POOLED
        cached = self.uncounted * is_pool if facts["cached"] is None else facts["cached"]
        self.reserved, self.cap = allocated + cached, facts["cap"] or math.inf
        # A pool's free part is room. A cache's is not: it was emptied as far as it could be.
        reusable = cached * is_pool
        self.room = min(self.free, self.cap - self.reserved) + reusable
        data = finding["bytes"] if finding and finding["code"] == "data" else None
        self.requested = self.call["requested"] or data or max(int(self.room), 0) + CONTEXT
        # A call that has made some of its pieces may have more to come.
        is_alone = self.call["step"] + self.call["rest"] < MIB
        self.is_exact = bool(self.call["requested"]) and is_alone and not is_pool
        self.further = self.requested + max(0, self.call["rest"] - cached + reusable)
        self.on_gpu = self.further - reusable - self.free
        self.under_cap = self.further - reusable - (self.cap - self.reserved)
        if max(self.on_gpu, self.under_cap) <= 0:  # yet it failed: the room is not in one piece
            if (facts["cap"] or facts["fixed_at_start"]) and self.free > self.requested:
                self.under_cap = self.requested
            else:
                self.on_gpu = self.requested if is_pool else 1

    @property
    def need(self) -> int:
        """All that the call takes beside its model."""
        return self.call["step"] + self.further

    def is_over(self, gpus: Sequence[Gpu]) -> bool:
        """Whether others have let go of enough since, so that the call would run as it is."""
        now = next((each for each in gpus if self.gpu and each["uuid"] == self.gpu["uuid"]), None)
        gained = (now["free"] or 0) - self.free - self.facts["released_since"] if now else 0
        is_free_to_grow = self.under_cap <= 0 and not self.facts["fixed_at_start"]
        return is_free_to_grow and gained >= max(self.on_gpu, TOLERANCE)

    def is_covered(self, actions: Iterable[Action]) -> bool:
        actions = list(actions)
        gpu = sum(action.bytes for action in actions if action.helps != "cap")
        cap = sum(math.inf if a.helps == "cap" else a.bytes for a in actions if a.helps != "gpu")
        return gpu >= self.on_gpu and cap >= self.under_cap


def cheapest(actions: Sequence[Action], shortfall: Shortfall) -> list[Action] | None:
    """Largest first. Where the call's need is an estimate, it takes all that costs nothing."""
    if not shortfall.is_covered(actions):
        return None
    chosen = list(actions)
    for action in sorted(actions, key=lambda action: (-action.cost, action.bytes)):
        rest = [other for other in chosen if other is not action]
        if shortfall.is_covered(
            other._replace(bytes=other.bytes - TOLERANCE // len(rest)) for other in rest
        ):
            chosen = rest
    # Even a request that stands alone may be the first of two, if there is room to be had for both.
    free = sorted(costless(actions, shortfall), key=lambda action: -action.bytes)
    twice = max(shortfall.on_gpu, shortfall.under_cap) + shortfall.requested
    is_cheap = sum(each.bytes for each in free) >= twice and not any(each.cost for each in chosen)
    for action in (each for each in free if each not in chosen):
        if not shortfall.is_exact or (is_cheap and sum(each.bytes for each in chosen) < twice):
            chosen.append(action)
    return sorted(chosen, key=lambda action: -action.bytes)


def costless(actions: Sequence[Action], shortfall: Shortfall) -> list[Action]:
    """Those of the kernel's own that cost nothing, and are worth a word."""
    own = (action for action in actions if action.cost == Cost.NOTHING and action.entry)
    return [action for action in own if action.bytes >= min(shortfall.total / 50, 512 * MIB)]
