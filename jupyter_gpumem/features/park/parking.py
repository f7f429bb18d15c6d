"""`%gpumem park`, `unpark` and `save`, and what they say."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from ...core import cuda, faults
from ...core.messages import ReadGpus, by_key
from ...core.remedies import listed, who_holds
from ...core.sizes import MIB, format_bytes
from ...memory import elsewhere, paths, retained
from ...memory.meter import Meter
from ...runtime.context import Context
from .gate import Gate
from .parked import NoRoomError, ParkedStorages
from .result import ParkingData

_NAMELESS = "held by compiled code, with no tensor that Python can reach"
_WAIT_SECONDS = 0.5
_WAYS_OUT = (
    "`%gpumem unpark --wait` waits for room. Meanwhile, `%gpumem save model model.pt` writes a "
    "model's weights to disk, and `%gpumem free NAME` drops what you do not need."
)


class _Resumer:
    """Installed by the first park, so that no other kernel's cells pay for it."""

    def __init__(self, _frameworks: object) -> None:
        self._gate: Gate | None = None

    def install(self, context: Context) -> None:
        cells, shared, parked = context.cells, context.shared, context.shared.get(ParkedStorages)

        def restore() -> str | None:
            try:
                with parked.progress.shown(in_cell=True):
                    parked.restore()
                return None
            except NoRoomError as error:
                problem = _no_room(error, shared.read_gpus)
            except KeyboardInterrupt:
                problem = "it was interrupted while its tensors were coming back. Nothing is lost."
            except Exception as error:
                faults.record("unparking", error)
                problem = f"its tensors are still parked: {error!r}\n{_WAYS_OUT}"
            return f"this cell did not run, because {problem}"

        if self._gate is None and cells.shell:
            self._gate = Gate(cells, cells.shell, restore)
            cells.after.append(lambda _: parked.sweep())


def park(context: Context) -> ParkingData:
    parked = context.shared.get(ParkedStorages)
    if not cuda.contexts():
        return _answer(parked, "This kernel holds no GPU memory, so there is nothing to park.")
    meter, earlier = Meter(context.frameworks, context.read_gpus), parked.bytes
    try:
        if elsewhere.is_frozen():
            raise ValueError("gc.freeze() hides tensors from the search; run gc.unfreeze() first")
        if not context.cells.is_alone():
            raise ValueError("parking has to run on the kernel's main thread, beside no other cell")
        context.shared.get(_Resumer).install(context)
        with parked.progress.shown(in_cell=context.cells.busy):
            skipped = parked.park()
    except ValueError as error:
        raise ValueError(f"nothing was parked: {error}") from None
    except KeyboardInterrupt:
        state = "The tensors are parked." if parked.bytes > earlier else "Nothing was parked."
        raise KeyboardInterrupt(state) from None
    release = meter.release()
    if (nameless := parked.mover.in_use() - sum(skipped.values())) >= MIB:
        skipped[_NAMELESS] = nameless
    notes = [
        f"{format_bytes(size)} stays on the GPU: it is {why}." for why, size in skipped.items()
    ]
    message = f"Parked {format_bytes(parked.bytes)} in RAM." if parked else "No tensor was parked."
    if release["freed"] is not None:
        back, held = format_bytes(release["freed"]), format_bytes(release["held"])
        message += f" The GPU got {back} back, and the kernel holds {held} with its CUDA context."
    notes += release["notes"] + ["The next cell brings it back."] * bool(parked)
    return ParkingData(
        message=message, freed=release["freed"], parked=parked.bytes, skipped=skipped, notes=notes
    )


def _answer(parked: ParkedStorages, message: str) -> ParkingData:
    return ParkingData(message=message, freed=0, parked=parked.bytes, skipped={}, notes=[])


def unpark(context: Context, wait: bool = False) -> ParkingData:
    parked = context.shared.get(ParkedStorages)
    if wait and not context.cells.busy:
        raise ValueError("only a cell can wait for room: run `%gpumem unpark --wait`")
    parked.sweep()
    size = parked.bytes
    with parked.progress.shown(in_cell=context.cells.busy):
        while parked:
            try:
                parked.restore()
            except NoRoomError as error:
                if error.capped or not wait:
                    raise ValueError(_no_room(error, context.read_gpus)) from None
                if parked.progress.is_due():
                    parked.progress.say(f"Waiting: {_shortage(error, context.read_gpus)}")
                time.sleep(_WAIT_SECONDS)
    return _answer(
        parked, f"{format_bytes(size)} is back on the GPU." if size else "Nothing is parked."
    )


def _no_room(error: NoRoomError, read_gpus: ReadGpus) -> str:
    if error.capped:
        return (
            f"the parked tensors need {format_bytes(error.needed)}, which this kernel's limit does "
            "not allow. Raise it, or run `%gpumem limit off`."
        )
    return f"{_shortage(error, read_gpus)}\n{_WAYS_OUT}"


def _shortage(error: NoRoomError, read_gpus: ReadGpus) -> str:
    needs = f"the parked tensors need {format_bytes(error.needed)}"
    key = next(each.key for each in cuda.devices() if each.ordinal == error.ordinal)
    gpu = by_key(read_gpus()).get(key)
    if gpu is None:
        return f"{needs}, and the GPU does not have that much free."
    who = listed(who_holds(gpu), most=3) or "what holds the rest cannot be seen from here"
    return f"{needs}, and GPU {gpu['index']} has {format_bytes(gpu['free'])} free: {who}."


def save(context: Context, words: Sequence[str] = ()) -> dict[str, str]:
    parked = context.shared.get(ParkedStorages)
    if len(words) != 2:
        raise ValueError("give a variable and a file, as in %gpumem save model model.pt")
    if not parked:
        raise ValueError("nothing is parked, so you can save it in the usual way")
    name, path = words[0], os.path.abspath(os.path.expanduser(words[1]))
    variables = retained.variables(context.shell)
    if (place := paths.resolve(name, variables)) is None:
        raise ValueError(retained.no_such_path(name, variables))
    try:
        with open(path, "xb") as file:  # an earlier checkpoint is never replaced
            try:
                parked.mover.save(place.value, parked.slots, file)
            except BaseException:
                os.unlink(path)
                raise
    except (OSError, RuntimeError) as error:
        raise ValueError(f"{name} was not saved: {error}") from None
    return {"message": f"Saved {name} to {path} ({format_bytes(os.path.getsize(path))})."}
