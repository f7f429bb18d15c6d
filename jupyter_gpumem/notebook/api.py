"""The public functions. A mistake in an argument raises ValueError and changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

from ..core import cuda
from ..core.messages import DeviceKey, by_key, device_key
from ..core.progress import Progress
from ..core.sizes import parse_duration, parse_size
from ..features.history import result as histories
from ..features.history.measure import Measurement
from ..features.limit.selection import Selection
from ..features.wait import waiting
from . import cluster, local, results

if TYPE_CHECKING:
    from .widget import Watch

Amount = float | str | None


@overload
def snapshot(*, on: None = None) -> results.Snapshot: ...
@overload
def snapshot(*, on: Any) -> cluster.Cluster: ...
def snapshot(*, on: Any = None) -> results.Snapshot | cluster.Cluster:
    """Who holds GPU memory now, here or `on` the workers of a Dask client.

    `.to_dict()` gives the form of `jupyter gpumem --json`.
    """
    return local.snapshot() if on is None else cluster.snapshot(on)


@overload
def limit(amount: Amount = None, *, children: bool = False, on: None = None) -> results.Setting: ...
@overload
def limit(amount: Amount = None, *, on: Any) -> cluster.Cluster: ...
def limit(
    amount: Amount = None, *, children: bool = False, on: Any = None
) -> results.Setting | cluster.Cluster:
    """Cap each framework's memory on each GPU, and have it grow on demand.

    A number is a fraction of the GPU. A string may also be "70%", "8GB" or "off".
    With no amount, show the current state. With `children`, each Python process that is started
    from here gets the same cap. With a Dask client as `on`, its workers are capped instead.
    """
    if on is None:
        return results.setting(local.run("limit", limit=amount, children=bool(children)))
    if children:
        raise ValueError("--children and --on do not go together")
    return cluster.limit(on, amount)


def wait(size: str | int, timeout: float | str | None = None) -> waiting.Room:
    """Wait until a GPU has this much free, and choose it if CUDA has not started.

    After `timeout` seconds, raise TimeoutError.
    """
    needed, seconds, progress = parse_size(size), parse_duration(timeout), Progress()
    if any(_unused().values()):
        local.run("trim")  # two waiters could otherwise wait for each other's cache
    gpus, unused = Selection([]).candidates(local.read_gpus()), _unused()
    spare = {each["uuid"]: unused.get(device_key(each["uuid"]), 0) for each in gpus}
    with progress.shown(in_cell=True):
        room = waiting.wait(
            local.monitor(), needed, gpus, timeout=seconds, say=progress.say, spare=spare
        )
    if not cuda.started():
        use(room.uuid)
        return replace(room, _advice="This kernel will use it.")
    ordinals = {each.key: each.ordinal for each in cuda.devices()}
    advice = f"Here it is cuda:{ordinals[device_key(room.uuid)]}." if len(ordinals) > 1 else ""
    return replace(room, _advice=advice)


def _unused() -> dict[DeviceKey, int]:
    """What this kernel's allocators hold for reuse."""
    allocators = local.session().status()["allocators"]
    return {key: sum(c["cached"] or 0 for c in each.values()) for key, each in allocators.items()}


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


@overload
def free(*names: str, all: bool = False, on: None = None) -> results.Release: ...
@overload
def free(*, on: Any) -> cluster.Cluster: ...
def free(*names: str, all: bool = False, on: Any = None) -> results.Release | cluster.Cluster:
    """Release caches, garbage and what an out-of-memory error pins.

    A variable, or a path that `why` prints, is deleted unless it holds no GPU memory.
    With `all`, the traceback and the outputs that hold GPU memory go too.
    With a Dask client as `on`, its workers release their caches.
    """
    if wrong := [type(name).__name__ for name in names if not isinstance(name, str)]:
        del names  # or this error's traceback would keep the very object alive
        raise ValueError(f'free takes names, as in free("model"), not a {wrong[0]}')
    if on is not None:
        if names or all:
            raise ValueError("workers have no variables or outputs, so --on takes nothing else")
        return cluster.free(on)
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
