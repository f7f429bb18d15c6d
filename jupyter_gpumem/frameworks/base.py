"""What every framework adapter provides."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..core import cuda, faults
from ..core.introspect import error_text
from ..core.messages import Counters, FrameworkState, Resource, Role, State
from ..core.sizes import Limit
from .imports import after_import
from .torch.tracing import Tracer


class Wanted(NamedTuple):
    limit: Limit | None = None
    growth: bool = False
    totals: tuple[int, ...] = ()  # each GPU's size by NVML, for use before CUDA has started


class GrowthVariable(NamedTuple):
    """What turns off a framework's habit of taking all its memory at once."""

    name: str
    values: tuple[str, ...]  # the spellings that the framework accepts; we export the first


class Block(NamedTuple):
    """The device memory behind an array."""

    ordinal: int
    key: Hashable  # equal for arrays that share the memory
    bytes: int
    viewed: int  # how much of it this array spans
    role: Role | None = None  # if the array itself shows it


def in_ram(ordinal: int) -> int:
    """What a parked block has in place of its GPU's ordinal. It is negative."""
    return ~ordinal


class Segment(NamedTuple):
    """A piece of a cache that can only go back to the driver as a whole."""

    free: int
    used: int
    addresses: list[int]  # of its live blocks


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


def release_of(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


class Build(NamedTuple):
    gpu: bool
    cuda: str | None = None  # the version that it was built for, where it says
    rocm: bool = False


def first_match(path: Path, pattern: str) -> str | None:
    """A setting in one of a framework's files, which is read and not imported."""
    match = path.is_file() and re.search(pattern, path.read_text(errors="replace"), re.MULTILINE)
    return match[1] if match else None


class Framework(ABC):
    """The public methods are safe at any moment; the private ones assume the import."""

    title: str
    package: str
    distribution: str  # what to install for a GPU
    trial: str  # a script that allocates once
    libraries: tuple[str, ...] = ()
    growth_variable: GrowthVariable | None = None
    keeps_pool = False
    counts_on_the_host = False  # reading its counters could never create a context
    copy_call: str | None = None  # gives a view a storage of its own
    defragment = ""  # the line that prevents fragmentation in a new kernel
    uncap = "%gpumem limit 100%"  # the line that lifts a cap which is not ours

    def __init__(self) -> None:
        self.wanted = Wanted()
        self.tracer = Tracer()
        self._hooked = False
        self._watching = False
        self._importing = False  # true while we are called from the framework's own import
        self._failure: str | None = None

    @property
    def module(self) -> Any:
        return sys.modules[self.package]

    def folder(self) -> Path | None:
        """Where the framework is installed. A mere folder of that name is no installation."""
        if self.package in sys.modules:
            spec = getattr(sys.modules[self.package], "__spec__", None)
        else:
            spec = importlib.util.find_spec(self.package)
        return Path(spec.origin).parent if spec and spec.origin else None

    def build(self, folder: Path, distributions: Collection[str]) -> Build:
        """What the installed framework was built for. By default a distribution's name says it."""
        named = (re.match(rf"{self.package}-cuda(\d\d)", name) for name in distributions)
        version = min((match[1] for match in named if match), default=None)
        return Build(bool(version), version)

    def limitations(self, version: str) -> list[str]:
        """What this package cannot do with a release of the framework."""
        return []

    def imported(self) -> bool:
        spec = getattr(sys.modules.get(self.package), "__spec__", None)
        return spec is not None and not getattr(spec, "_initializing", False)

    def started(self) -> bool:
        """Whether the framework has set up its GPU allocator."""
        return self.imported() and self._started()

    def prepare(self) -> None:
        """Called once, when the session begins."""
        if self.imported():
            self._observe()
        else:
            after_import(self.package, self._observe_import)

    def _observe_import(self) -> None:
        self._importing = True
        self._observe()
        self._importing = False

    def _observe(self) -> None:  # noqa: B027 (optional)
        """Begin to follow what the framework keeps no record of. It must not raise."""

    def forget_devices(self) -> None:  # noqa: B027 (optional)
        """The choice of GPUs has changed before CUDA's start. Drop what was cached about them."""

    def growth_note(self) -> str | None:
        """What growth without a limit leaves in place."""
        return None

    def configure(self, wanted: Wanted) -> None:
        """Make a setting hold as soon as it can."""
        self.wanted = wanted
        if self.imported():
            self._configure()
        elif not self._watching:
            self._watching = True
            after_import(self.package, self._on_import)

    def _on_import(self) -> None:
        self._importing = True
        self._configure()
        self._importing = False

    def _configure(self) -> None:
        if not self._hooked:
            with self._guarded():
                self._hook()
                self._hooked = True
        if self._hooked:
            with self._guarded():
                self._apply()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Our hooks run inside the user's code, which goes on while the state tells the failure."""
        try:
            yield
        except Exception as error:
            faults.record(f"applying a setting to {self.title}", error)
            self._failure = f"this {self.title} did not take the setting: {error!r}"

    def after_cell(self) -> list[str]:
        """Catch up with what no hook saw. Return what the user must be told of it."""
        if self._failure or not self.imported():
            return []
        if self._hooked:
            with self._guarded():
                return self._catch_up() or []
        elif self._watching:  # another import hook came before ours
            self._configure()
        return []

    def _catch_up(self) -> list[str] | None:
        """Notice what a cell did behind our hooks."""
        return None

    def state(self) -> FrameworkState:
        """Whether the limit holds. Safe on any thread."""
        problem = self._failure
        if self.wanted.limit:
            problem = self._foreign_build() or problem or self._no_gpu() or self._cap_ignored()
        state: State
        if problem:
            state, reason = "not applied", problem
        elif self.started():
            state, reason = self._state_once_started()
        else:
            state, reason = "pending", self._pending_reason()
        return FrameworkState(name=self.title, state=state, reason=reason)

    def _foreign_build(self) -> str | None:
        if self.imported() and self._built_for_rocm():
            return f"not supported: this {self.title} is built for AMD GPUs"
        return None

    def _no_gpu(self) -> str | None:
        if self.started() and not cuda.devices():
            return f"not supported: {self.title} has started without an NVIDIA GPU"
        return None

    def _built_for_rocm(self) -> bool:
        return False

    def growth_state(self) -> FrameworkState:
        state, reason = self._growth_state()
        return FrameworkState(name=self.title, state=state, reason=reason)

    def _growth_state(self) -> tuple[State, str]:
        return "applied" if self.wanted.growth else "not applied", f"{self.title} always grows"

    def counters(self, device: cuda.Device) -> Counters | None:
        """Counters for a device that has a context. Safe on any thread."""
        with faults.contained(f"reading {self.title}'s counters"):
            return self._counters(device) if self.started() else None
        return Counters(allocated=None, cached=None, peak=None, limit=None)

    def _pending_reason(self) -> str:
        return f"takes effect when {self.title} starts on the GPU"

    def _state_once_started(self) -> tuple[State, str]:
        return "applied", "in force now"

    def _cap_ignored(self) -> str | None:
        """Why a cap has no effect with the allocator that the user chose."""
        return None

    def stranded(self, device: cuda.Device) -> int:
        """Cached bytes that share a segment with live arrays, which `release` cannot return."""
        return 0

    def release(self, device: cuda.Device) -> None:  # noqa: B027 (optional)
        """Give cached memory back to the driver. Only once started, and only between cells."""

    def segments(self, device: cuda.Device) -> list[Segment]:
        """Those that are partly free."""
        return []

    def figures(self, error: BaseException) -> Figures:
        return Figures(size_in(error_text(error) or str(error), "allocat(?:e|ing) {}"))

    def own_cap(self, device: cuda.Device) -> int | None:
        """The share that the framework has given itself."""
        return None

    def is_capped_by_us(self, device: cuda.Device, cap: int | None) -> bool:
        limit = self.wanted.limit
        return bool(limit and cap and cap >= 0.99 * limit.bytes_of(device.total))

    def inspecting(self) -> contextlib.AbstractContextManager[object]:
        """Keeps the user's code from running while `block_reader`'s function is used."""
        return contextlib.nullcontext()

    def block_reader(self) -> Callable[[object], list[Block]]:
        """`blocks`, which an adapter can make faster for many arrays."""
        return lambda array: list(self.blocks(array))

    def witness(self, array: object) -> object:
        """What a weak reference can follow to tell that an array's memory is still the same."""
        return array

    def has_graph(self, array: object) -> bool:
        return False

    def can_detach(self, array: object) -> bool:
        return False

    def detach(self, array: object) -> None:  # noqa: B027 (optional)
        """Drop an array's autograd graph, and keep its values."""

    def graph(self, array: object, visited: dict[int, object]) -> Iterator[object]:
        """What an array's autograd graph keeps alive. Its nodes go into `visited`."""
        return iter(())

    @abstractmethod
    def _started(self) -> bool: ...

    @abstractmethod
    def _hook(self) -> None:
        """Arrange, once, for the setting to be read when the framework starts."""

    @abstractmethod
    def _apply(self) -> None:
        """Act on a changed setting without starting anything."""

    @abstractmethod
    def _counters(self, device: cuda.Device) -> Counters | None: ...

    @abstractmethod
    def array_types(self) -> tuple[type, ...]: ...

    def blocks(self, array: object) -> Iterable[Block]:
        """The GPU memory behind an array, found without running a subclass's code."""
        raise NotImplementedError

    @abstractmethod
    def exhausted(self, error: BaseException) -> Resource | None:
        """Which memory ran out, if the error is this framework's word for that."""
