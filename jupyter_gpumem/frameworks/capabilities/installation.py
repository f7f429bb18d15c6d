"""Whether a framework is installed, imported and started."""

from __future__ import annotations

import functools
import importlib.util
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ...core import faults, patches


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


class Installation(ABC):
    """The public methods are safe at any moment; the private ones assume the import."""

    title: str
    package: str
    distribution: str  # what to install for a GPU
    trial: str  # a script that allocates once
    switch = ""  # the line that moves later work to the GPU with the number {}
    libraries: tuple[str, ...] = ()
    _importing = False  # true while we are called from the framework's own import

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
            self._begin_observing()
        else:
            patches.after_import(self.package, functools.partial(self._begin_observing, True))

    def _begin_observing(self, importing: bool = False) -> None:
        self._importing = importing
        with faults.contained(f"following {self.title}"):
            self._observe()
        self._importing = False

    def _observe(self) -> None:  # noqa: B027 (optional)
        """Begin to follow what the framework keeps no record of."""

    def forget_devices(self) -> None:  # noqa: B027 (optional)
        """The choice of GPUs has changed before CUDA's start. Drop what was cached about them."""

    def _built_for_rocm(self) -> bool:
        return False

    @abstractmethod
    def _started(self) -> bool: ...
