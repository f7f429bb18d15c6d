"""What a command that runs in the kernel is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

from ..core.messages import ReadGpus
from ..core.shell import Shell
from ..frameworks.base import Framework
from .cells import Cells

T = TypeVar("T")


class Shared:
    """The state that outlasts a command."""

    def __init__(self, frameworks: list[Framework]) -> None:
        self.frameworks = frameworks
        self.read_gpus: ReadGpus = list  # for work that no caller has asked for
        self._instances: dict[object, object] = {}

    def get(self, cls: Callable[[list[Framework]], T]) -> T:
        """The kernel's one instance of a class, made on first use."""
        if cls not in self._instances:
            self._instances.setdefault(cls, cls(self.frameworks))
        return cast("T", self._instances[cls])


@dataclass(frozen=True)
class Context:
    shared: Shared
    read_gpus: ReadGpus
    cells: Cells
    waited_for_a_cell: bool = False

    @property
    def frameworks(self) -> list[Framework]:
        return self.shared.frameworks

    @property
    def shell(self) -> Shell:
        if self.cells.shell is None:
            raise ValueError("this needs IPython or a notebook, whose variables it searches")
        return self.cells.shell
