"""Recognising an out-of-memory error from any framework."""

from __future__ import annotations

from .. import faults
from ..frameworks.base import Framework
from ..frameworks.fixed import FixedAtStart
from ..protocol import Shortage
from . import retained


def find(
    error: BaseException | None, frameworks: list[Framework]
) -> tuple[Framework, BaseException] | None:
    for cause in retained.causes(error):
        for framework in frameworks:
            with faults.contained(f"recognising {framework.title}'s errors"):
                if framework.imported() and framework.is_out_of_memory(cause):
                    return framework, cause
    return None


def out_of_memory(error: BaseException | None, frameworks: list[Framework]) -> bool:
    """Whether a GPU ran out of memory in this error, or in one that it was raised from."""
    return find(error, frameworks) is not None


def shortage(error: BaseException, frameworks: list[Framework]) -> Shortage | None:
    found = find(error, frameworks)
    if found is None:
        return None
    framework, cause = found
    return Shortage(
        framework=framework.title,
        requested=framework.figures(cause).requested,
        limit_is_fixed=isinstance(framework, FixedAtStart),
    )
