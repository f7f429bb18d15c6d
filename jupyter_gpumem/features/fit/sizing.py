"""The largest batch that a trial allows, and the one to recommend."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...frameworks.capabilities.replaying import Trial

_LARGEST = 1 << 30
_STRIDE = 0.98


def _bisect(holds: Callable[[int], bool], start: int) -> int:
    """The largest batch for which it holds, or 0."""
    low, high = 0, start
    while high < _LARGEST and holds(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _descend(holds: Callable[[int], bool], batch: int) -> int:
    """With the allocator's holes, a batch can fail where a larger one fits."""
    while batch and not holds(batch):
        batch = math.floor(batch * _STRIDE)
    return batch


def maximum(trial: Trial, start: int) -> int:
    while trial.refine(bound := _bisect(lambda b: trial.peak(b) <= trial.available, start)):
        start = bound
    return _descend(trial.fits, bound)


def recommended(trial: Trial, most: int) -> int:
    """It leaves the trial's margin, and fits also with less room and in other layouts."""
    wanted = math.ceil(most * (1 - trial.margin))
    return _descend(lambda batch: trial.fits(batch, carefully=True), wanted) or min(most, 1)


def split(batch: int, most: int) -> tuple[int, int]:
    """A smaller batch, and how many of them make the whole one: exactly, unless that is slow."""
    fewest = math.ceil(batch / most)
    steps = next((n for n in range(fewest, 2 * fewest) if batch % n == 0), fewest)
    return math.ceil(batch / steps), steps
