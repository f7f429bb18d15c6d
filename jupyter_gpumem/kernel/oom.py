"""Recognising an out-of-memory error from any framework."""

from __future__ import annotations

from . import history
from .frameworks.base import Framework


def out_of_memory(error: BaseException | None, frameworks: list[Framework]) -> bool:
    """Whether a GPU ran out of memory in this error, or in one that it was raised from."""
    return any(
        framework.is_out_of_memory(cause)
        for cause in history.causes(error)
        for framework in frameworks
        if framework.imported()
    )
