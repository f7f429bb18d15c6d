"""One small adapter for each framework. None of them imports its framework."""

from __future__ import annotations

from .. import cuda
from ..reports import Usage
from .base import Framework
from .cupy import CuPy
from .jax import Jax
from .paddle import Paddle
from .tensorflow import TensorFlow
from .torch import PyTorch


def create() -> list[Framework]:
    return [PyTorch(), TensorFlow(), Jax(), Paddle(), CuPy()]


def usage_on(device: cuda.Device, frameworks: list[Framework]) -> dict[Framework, Usage]:
    """The counters of each framework that runs on a device."""
    return {each: usage for each in frameworks if (usage := each.usage(device))}


def combined(usages: list[Usage]) -> Usage:
    """Several allocators' counters as one. A figure that any of them lacks is unknown."""

    def total(figures: list[int | None]) -> int | None:
        known = [figure for figure in figures if figure is not None]
        return sum(known) if known and len(known) == len(figures) else None

    return Usage(
        allocated=total([usage["allocated"] for usage in usages]),
        cached=total([usage["cached"] for usage in usages]),
        peak=usages[0]["peak"] if len(usages) == 1 else None,  # peaks do not add
        limit=total([usage["limit"] for usage in usages]),
    )
