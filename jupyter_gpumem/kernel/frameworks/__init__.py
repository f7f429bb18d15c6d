"""One small adapter for each framework. None of them imports its framework."""

from __future__ import annotations

from .. import cuda
from ..protocol import Usage
from ..sizes import known_sum
from .base import Framework
from .cupy import CuPy
from .jax import Jax
from .paddle import Paddle
from .tensorflow import TensorFlow
from .torch import PyTorch


def create() -> list[Framework]:
    return [PyTorch(), TensorFlow(), Jax(), Paddle(), CuPy()]


def growth_environment(frameworks: list[Framework]) -> dict[str, str]:
    """The variables that make these frameworks take memory on demand."""
    variables = (each.growth_variable for each in frameworks)
    return {variable.name: variable.values[0] for variable in variables if variable}


def usage_on(device: cuda.Device, frameworks: list[Framework]) -> dict[Framework, Usage]:
    """The counters of each framework that runs on a device."""
    return {each: usage for each in frameworks if (usage := each.usage(device))}


def combined(usages: list[Usage]) -> Usage:
    """Several allocators' counters as one. A figure that any of them lacks is unknown."""
    return Usage(
        allocated=known_sum([usage["allocated"] for usage in usages]),
        cached=known_sum([usage["cached"] for usage in usages]),
        peak=usages[0]["peak"] if len(usages) == 1 else None,  # peaks do not add
        limit=known_sum([usage["limit"] for usage in usages]),
    )
