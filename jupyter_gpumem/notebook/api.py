"""The public functions. A mistake in an argument raises ValueError and changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..kernel.protocol import DeviceKey, by_key
from . import history as histories
from . import local, results
from .measure import Measurement

if TYPE_CHECKING:
    from .widget import Watch


def snapshot() -> results.Snapshot:
    """Who holds GPU memory now. `.to_dict()` gives the form of `jupyter gpumem --json`."""
    return local.snapshot()


def limit(amount: float | str | None = None) -> results.Setting:
    """Cap each framework's memory on each GPU, and have it grow on demand.

    A number is a fraction of the GPU. A string may also be "70%", "8GB" or "off".
    With no argument, show the current state.
    """
    return results.setting(local.run("limit", limit=amount))


def growth(on: bool | None = None) -> results.Setting:
    """Have the frameworks that take their memory all at once take it as they need it."""
    if on not in (None, True, False):
        raise ValueError(f"growth takes True or False, not {on!r}")
    return results.setting(local.run("growth", on=None if on is None else bool(on)))


def use(gpus: int | str | Sequence[int | str] | None = None) -> results.Setting:
    """Choose GPUs by nvidia-smi's numbers or by UUID, or with "auto", "none" or "off"."""
    if isinstance(gpus, (list, tuple, range)):
        gpus = ",".join(map(str, gpus)) or "none"
    return results.setting(local.run("use", gpus=None if gpus is None else str(gpus)))


def why(name: str | None = None) -> results.Explanation:
    """Split this kernel's GPU memory into parts, and say what releases each.

    With a variable's name or a path, split that one level down.
    """
    if not isinstance(name, (str, type(None))):
        kind = type(name).__name__
        del name  # or this error's traceback would keep the very object alive
        raise ValueError(f'why takes a name, as in why("model"), not a {kind}')
    return results.explanation(local.run("why", name=name))


def free(*names: str, all: bool = False) -> results.Release:
    """Release caches, garbage and what an out-of-memory error pins.

    What is named is deleted: a variable, or a path that `why` prints.
    With `all`, the traceback and the outputs that
    hold GPU memory go too.
    """
    if wrong := [type(name).__name__ for name in names if not isinstance(name, str)]:
        del names  # or this error's traceback would keep the very object alive
        raise ValueError(f'free takes names, as in free("model"), not a {wrong[0]}')
    return results.release(local.run("free", names=names, all=bool(all)))


def park() -> results.Parking:
    """Move this kernel's GPU tensors to RAM. The next cell brings them back.

    Where that would not be safe, it raises ValueError and changes nothing.
    """
    return results.parking(local.run("park"))


def unpark(wait: bool = False) -> results.Parking:
    """Bring them all back now. If the GPU has no room, wait for it or raise ValueError."""
    return results.parking(local.run("unpark", wait=bool(wait)))


def history() -> histories.History:
    """Each cell's change and peak. `pandas.DataFrame(history().cells)` makes a table of them."""
    return histories.history(local.run("history"), trace(), _indexes())


def trace(on: bool | None = None) -> histories.Trace:
    """Record which line allocates what. With no argument, split the latest cell's peak by line."""
    if on not in (None, True, False):
        raise ValueError(f"trace takes True or False, not {on!r}")
    result = local.run("trace", on=on)
    return histories.trace(result, _indexes() if result["lines"] else {})


def _indexes() -> dict[DeviceKey, int]:
    return {key: gpu["index"] for key, gpu in by_key(local.read_gpus(thorough=False)).items()}


def measure() -> Measurement:
    """Measure a `with` block: see `.change`, `.peak`, `.exact` and `.devices` afterwards."""
    return Measurement()


def watch() -> Watch:
    """The live view, as a widget."""
    from .widget import Watch

    return Watch()
