"""Reading a framework's out-of-memory errors."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import NamedTuple

from ...core.introspect import error_text
from ...core.messages import Resource


class Figures(NamedTuple):
    """What an out-of-memory error says about the moment at which it was raised."""

    requested: int | None = None
    ordinal: int | None = None
    free: int | None = None
    allocated: int | None = None
    cached: int | None = None
    cap: int | None = None


def size_in(text: str, pattern: str) -> int | None:
    """The size where a pattern has {}, as in 2.00 GiB, 1,024 bytes or 1.500000GB."""
    match = re.search(pattern.format(r"(\d[\d,]*(?:\.\d+)?) ?(?:bytes|([KMGT]?)i?B)"), text)
    if match is None:
        return None
    return int(float(match[1].replace(",", "")) * 1024 ** " KMGT".index(match[2] or " "))


class Errors(ABC):
    @abstractmethod
    def exhausted(self, error: BaseException) -> Resource | None:
        """Which memory ran out, if the error is this framework's word for that."""

    def figures(self, error: BaseException) -> Figures:
        return Figures(size_in(error_text(error) or str(error), "allocat(?:e|ing) {}"))
