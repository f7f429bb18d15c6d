"""The pure function from facts to causes, most decisive first.

A cause counts only if removing it would have made the room. Among those that count, the one that
holds most comes first: the failed request is seldom the last that the call would have made.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...core.messages import Cause, Facts, Gpu
from . import inside, outside
from .outside import Neighbours
from .situation import Situation

_OUTSIDE = ("children", "others", "strays", "unseen")


def diagnose(facts: Facts, gpus: Sequence[Gpu], neighbours: Neighbours) -> list[Cause]:
    situation = Situation(facts, gpus)
    gpu, step = situation.gpu, inside.step_bytes(situation)
    elsewhere = outside.wrong_gpu(situation, gpu) if gpu and not situation.gpu_had_room else None
    if situation.can_never_fit:
        return [inside.too_large(situation), *([elsewhere] if elsewhere else [])]
    if situation.gpu_had_room and not (situation.requested or facts["fixed_at_start"]):
        return []  # the driver refused something else, such as pinning RAM
    candidates = list(inside.suspects(situation))
    if gpu and not situation.gpu_had_room:
        found = outside.causes(situation, gpu, neighbours)
        candidates += (each for each in found if each["bytes"] >= situation.total / 20)
    causes = _decisive(candidates, situation)
    from_outside = [each for each in causes if each["code"] in _OUTSIDE]
    room = (situation.free or 0) + sum(each["bytes"] for each in from_outside[:1])
    # Under a cap that is far below the GPU's size, it is the cap and not the step that is unusual.
    capped = situation.gpu_had_room or (situation.cap_lacked > 0 and bool(from_outside))
    # Beside something larger that the user can drop, there is no telling that the step is at fault.
    wasted = max((each["bytes"] for each in causes if each not in from_outside), default=0)
    if wasted >= situation.lacked:  # nor is a much smaller neighbour worth disturbing
        causes = [c for c in causes if c["code"] != "others" or c["bytes"] >= wasted / 4]
    if step >= max(situation.capacity / 4, wasted, room / 2 if capped else 0):
        causes.append(inside.too_large(situation))
    causes.sort(key=lambda each: -each["bytes"])
    if elsewhere:  # moving costs nobody else anything
        others = (n for n, each in enumerate(causes) if each["code"] in ("others", "unseen"))
        causes.insert(next(others, len(causes)), elsewhere)
    explained = causes and causes[0]["code"] in ("earlier-error", "fragmentation")
    if capped and not explained and (facts["cap"] or facts["fixed_at_start"]):
        causes.append(inside.cap(situation, room=room))
    return causes or _last_resort(situation)


def _decisive(candidates: list[Cause], situation: Situation) -> list[Cause]:
    """Those that would each have made the room, or else the fewest that would have together."""

    def lacked(cause: Cause) -> float:
        return situation.gpu_lacked if cause["code"] in _OUTSIDE else situation.lacked

    candidates.sort(key=lambda each: -each["bytes"])
    if alone := [each for each in candidates if each["bytes"] >= lacked(each)]:
        return alone
    for count in range(2, len(candidates) + 1):
        if sum(each["bytes"] for each in candidates[:count]) >= situation.lacked:
            return [_prefixed("also" if n else "in part", candidates[n]) for n in range(count)]
    return []


def _prefixed(word: str, cause: Cause) -> Cause:
    return cause | {
        "summary": f"{word}, {cause['summary']}",
        "message": f"{word}, {cause['message']}",
    }


def _last_resort(situation: Situation) -> list[Cause]:
    """Too large, unless most of the memory is unaccounted for: a wrong cause is worse than none."""
    known = situation.made + sum(situation.facts["uses"].values()) + situation.requested
    share = situation.facts["cap"] or situation.total
    return [inside.too_large(situation)] if known >= min(share, situation.total) / 2 else []
