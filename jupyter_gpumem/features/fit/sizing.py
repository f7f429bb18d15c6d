"""The largest batch that a trial allows, and the one to recommend."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...frameworks.capabilities.replaying import Trial

_LARGEST = 1 << 30


def largest(fits: Callable[[int], bool], start: int, most: int = _LARGEST) -> int:
    """By bisection, or 0 if not even 1 fits."""
    low, high = 0, min(start, most)
    while fits(high):
        if high == most:
            return most
        low, high = high, min(2 * high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def maximum(trial: Trial, start: int) -> int:
    while trial.refine(found := largest(lambda batch: trial.usage(batch).fits, start)):
        start = found
    return found


def recommended(trial: Trial, most: int) -> int:
    """It leaves the trial's margin, and fits also with less room and in other layouts."""
    wanted = math.ceil(most * (1 - trial.margin))
    if wanted <= 1:
        return wanted
    return max(1, largest(lambda batch: trial.usage(batch, carefully=True).fits, wanted, wanted))


def split(batch: int, most: int) -> tuple[int, int]:
    """A smaller batch, and how many of them make the whole one: exactly, unless that is slow."""
    fewest = math.ceil(batch / most)
    steps = next((n for n in range(fewest, 2 * fewest) if batch % n == 0), fewest)
    return math.ceil(batch / steps), steps
