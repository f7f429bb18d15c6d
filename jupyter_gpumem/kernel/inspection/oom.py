"""Recognising an out-of-memory error from any framework."""

from __future__ import annotations

import re

from .. import faults
from ..frameworks.base import FixedAtStart, Framework
from ..protocol import Shortage
from . import retained

# "Tried to allocate 2.00 GiB", "allocating 1,024 bytes", "Cannot allocate 1.500000GB memory"
_REQUEST = re.compile(r"allocat(?:e|ing) (\d[\d,]*(?:\.\d+)?) ?(?:bytes|([KMGT]?)i?B)")


def _find(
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
    return _find(error, frameworks) is not None


def shortage(error: BaseException, frameworks: list[Framework]) -> Shortage | None:
    found = _find(error, frameworks)
    if found is None:
        return None
    framework, cause = found
    requested = None
    if match := _REQUEST.search(str(cause)):
        unit = 1024 ** " KMGT".index(match[2] or " ")
        requested = int(float(match[1].replace(",", "")) * unit)
    return Shortage(
        framework=framework.title,
        requested=requested,
        limit_is_fixed=isinstance(framework, FixedAtStart),
    )
