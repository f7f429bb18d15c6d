"""What every framework adapter provides."""

from __future__ import annotations

import importlib.util
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from .. import cuda
from ..imports import after_import
from ..reports import APPLIED, NEEDS_RESTART, NOT_APPLIED, PENDING, State, Usage
from ..sizes import Limit


class Wanted(NamedTuple):
    limit: Limit | None = None
    growth: bool = False


class Block(NamedTuple):
    """The device memory behind an array."""

    ordinal: int
    key: Hashable  # equal for arrays that share the memory
    bytes: int
    viewed: int  # how much of it this array spans
    has_graph: bool = False


class Framework(ABC):
    """The public methods are safe at any moment; the private ones assume the import."""

    title: str
    package: str
    # The variable, and its value, that turns off a framework's habit of taking all memory at once.
    growth_variable: tuple[str, str] | None = None
    keeps_pool = False

    def __init__(self) -> None:
        self.wanted = Wanted()
        self._hooked = False
        self._watching = False
        self._failure: str | None = None

    @property
    def module(self) -> Any:
        return sys.modules[self.package]

    def installed(self) -> bool:
        if self.package in sys.modules:
            return sys.modules[self.package] is not None
        spec = importlib.util.find_spec(self.package)
        return spec is not None and spec.origin is not None  # not a mere folder of that name

    def imported(self) -> bool:
        spec = getattr(sys.modules.get(self.package), "__spec__", None)
        return spec is not None and not getattr(spec, "_initializing", False)

    def started(self) -> bool:
        """Whether the framework has set up its GPU allocator."""
        return self.imported() and self._started()

    def configure(self, wanted: Wanted) -> None:
        """Make a setting hold as soon as it can."""
        self.wanted = wanted
        if self.imported():
            self._configure()
        elif not self._watching:
            self._watching = True
            after_import(self.package, self._configure)

    def _configure(self) -> None:
        try:
            if not self._hooked:
                self._hook()
                self._hooked = True
            self._apply()
        except Exception as error:  # it would otherwise break the user's import
            self._fail(error)
        else:
            self._failure = None

    def _fail(self, error: Exception) -> None:
        self._failure = f"this {self.title} did not take the setting: {error!r}"

    def after_cell(self) -> None:  # noqa: B027 (optional)
        """Catch up, where the framework offers no hook into its start."""

    def state(self) -> State:
        problem = self._failure or (self.wanted.limit and self._cap_ignored())
        if problem:
            state, reason = NOT_APPLIED, problem
        elif self.started():
            state, reason = self._state_once_started()
        else:
            state, reason = PENDING, self._pending_reason()
        return State(name=self.title, state=state, reason=reason)

    def usage(self, device: cuda.Device) -> Usage | None:
        """Counters for a device that has a context. Safe on any thread."""
        try:
            return self._usage(device) if self.started() else None
        except Exception:  # a framework in any state must not cost the others their figures
            return Usage(allocated=None, cached=None, peak=None, limit=None)

    def _pending_reason(self) -> str:
        return f"takes effect when {self.title} starts on the GPU"

    def _state_once_started(self) -> tuple[str, str]:
        return APPLIED, "in force now"

    def _cap_ignored(self) -> str | None:
        """Why a cap has no effect with the allocator that the user chose."""
        return None

    def release(self, device: cuda.Device) -> None:  # noqa: B027 (optional)
        """Give cached memory back to the driver. Only once started, and only between cells."""

    @abstractmethod
    def _started(self) -> bool: ...

    @abstractmethod
    def _hook(self) -> None:
        """Arrange, once, for the setting to be read when the framework starts."""

    @abstractmethod
    def _apply(self) -> None:
        """Act on a changed setting without starting anything."""

    @abstractmethod
    def _usage(self, device: cuda.Device) -> Usage | None: ...

    @abstractmethod
    def array_types(self) -> tuple[type, ...]: ...

    @abstractmethod
    def blocks(self, array: Any) -> Iterable[Block]:
        """The GPU memory behind an array, found without running a subclass's code."""

    @abstractmethod
    def is_out_of_memory(self, error: BaseException) -> bool: ...


class FixedAtStart(Framework):
    """A framework that reads its settings once, when it first uses the GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.given = Wanted()

    def _apply(self) -> None:
        if not self._started():
            self.given = self.wanted
            self._give()

    def _give(self) -> None:
        """Hand over `given` now, where no hook reads it at the start."""

    def _state_once_started(self) -> tuple[str, str]:
        same_growth = self.growth_variable is None or self.given.growth == self.wanted.growth
        if self.given.limit == self.wanted.limit and same_growth:
            return APPLIED, f"{self.title} started with it"
        had = f"a limit of {self.given.limit}" if self.given.limit else "no limit of ours"
        return NEEDS_RESTART, f"{self.title} has started, with {had}; restart and run this first"


def shared_fraction(limit: Limit) -> float:
    """One fraction that exceeds the limit on no GPU. For a size, this starts the driver."""
    if limit.size is None:
        return limit.fraction
    cuda.start()
    return min((limit.fraction_of(device.total) for device in cuda.devices()), default=1.0)


def inherited(base: type, name: str, array: Any) -> Any:
    """An attribute as the framework's own class defines it, whatever a subclass has put there."""
    for owner in base.__mro__:
        if name in vars(owner):
            return vars(owner)[name].__get__(array, type(array))
    raise AttributeError(name)
