"""What a feature is given by a kernel that has the package installed, and so has a monitor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from ..core.messages import Gpu, Result, Status
from ..frameworks.base import Framework

if TYPE_CHECKING:
    from .monitor import Monitor


class Local(Protocol):
    def monitor(self) -> Monitor: ...

    def status(self) -> Status: ...

    def is_attached(self) -> bool: ...

    def frameworks(self) -> list[Framework]: ...

    def read_gpus(self, *, thorough: bool = True) -> list[Gpu]: ...

    def run(self, name: str, /, **arguments: object) -> Result: ...
