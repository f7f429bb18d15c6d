"""Replaying a step at another batch size, to see what it would allocate."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ...core.messages import Role

Change = Literal["accumulation", "bf16", "checkpointing", "sequence", "optimizer"]
IsUsers = Callable[[object], bool]  # takes a module's name


class StackFrame(NamedTuple):
    code: Any
    line: int
    names: Mapping[str, Any]  # its locals
    namespace: Mapping[str, Any]  # its globals


class Prerequisite(NamedTuple):
    """A line without which a change would have no effect."""

    line: str  # empty if the objects that it needs have no name
    sentence: str  # which tells the user


class Trial(ABC):
    """A step with some changes made to it, on the GPU as it is now."""

    available: int  # to the framework
    others: int  # what the kernel holds beside the step
    roles: Mapping[Role, int]  # what it needs at any batch
    assumed: list[str]  # sentences about what the replay could not know
    margin: float  # the share of the largest batch that is left unused

    @abstractmethod
    def peak(self, batch: int) -> int:
        """Of all that the framework would have in use on the GPU."""

    @abstractmethod
    def fits(self, batch: int, *, carefully: bool = False) -> bool:
        """`carefully` leaves room for what a card may add, and tries other layouts."""

    @abstractmethod
    def refine(self, batch: int) -> bool:
        """Replay at a batch that is far from those so far. Return whether that was needed."""


class Step(ABC):
    """One pass of a loop. It keeps no GPU memory alive."""

    setting = ""  # the name of its batch size
    batch = 1
    trains = True
    shapes = ""  # as in "at 512 tokens"
    leftovers: Collection[str] = ()  # the variables that each pass makes anew
    notes: Sequence[str] = ()

    @abstractmethod
    def trial(
        self, changes: Collection[Change], released: Collection[int], cap: int | None, taken: int
    ) -> Trial:
        """Before the step runs, the `released` addresses go, and `taken` more bytes come."""

    @abstractmethod
    def changes(self, variables: Mapping[str, Any]) -> dict[Change, str]:
        """Those that apply, each with the code that makes it in terms of the user's variables."""

    def prerequisites(self, variables: Mapping[str, Any]) -> dict[Change, Prerequisite]:
        return {}

    @abstractmethod
    def accumulating(self, batch: int, steps: int) -> str:
        """The code that runs this many smaller batches for each of its own."""

    @abstractmethod
    def check(self, batch: int) -> bool:
        """Whether a few real passes fit. They write nothing to the user's arrays."""

    @abstractmethod
    def start(self) -> None:
        """Start the framework on its GPU, which creates a context and applies the limit."""

    @abstractmethod
    def tidy(self) -> None:
        """Remove what its trials have left in the libraries' caches."""

    @property
    @abstractmethod
    def ordinal(self) -> int:
        """CUDA's number for its GPU."""


class Replaying:
    """Its methods raise CannotReplayError."""

    can_replay = False

    def failed_step(self, frames: Sequence[StackFrame], is_users: IsUsers) -> Step:
        raise NotImplementedError

    def given_step(self, given: Sequence[Any], is_users: IsUsers) -> Step | None:
        """From its own trainer, or from its own model with a batch, an optimizer and a loss."""
        return None
