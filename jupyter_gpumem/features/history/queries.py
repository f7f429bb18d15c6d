"""`%gpumem history` and `%gpumem trace`."""

from __future__ import annotations

from typing import TypedDict

from ...core import cuda
from ...core.messages import DeviceKey
from ...memory.lines import Lines
from ...runtime.context import Context
from .record import CellRecord, Record


class HistoryData(TypedDict):
    cells: list[CellRecord]
    dropped: int


class LineData(TypedDict):
    key: DeviceKey
    origin: str | None
    bytes: int


class TraceData(TypedDict):
    """With the latest cell's peak by line."""

    on: bool
    message: str
    execution_count: int | None
    lines: list[LineData]
    exact: bool


def history(context: Context) -> HistoryData:
    record = context.shared.get(Record)
    return HistoryData(cells=list(record.cells), dropped=record.dropped)


def trace(context: Context, on: bool | None = None) -> TraceData:
    tracers = [each.tracer for each in context.frameworks]
    for tracer in tracers if on is not None else ():
        tracer.set(on=bool(on))
    is_on = any(each.is_on for each in tracers)
    states = [each.state() for each in tracers if each.is_on]
    message = " ".join([f"Tracing is {'on' if is_on else 'off'}.", *filter(None, states)])
    result = TraceData(on=is_on, message=message, execution_count=None, lines=[], exact=True)
    cells = [each for each in context.shared.get(Record).cells if each["source"]]
    ours = ("%gpumem", "gm.")
    cell = next((each for each in reversed(cells) if not each["source"].startswith(ours)), None)
    if cell and is_on and on is None:
        result["execution_count"], lines = cell["execution_count"], Lines(context.shell)
        for device in cuda.contexts():
            for tracer in tracers:
                blocks, exact = tracer.at_peak(device.ordinal, cell["started"], cell["ended"])
                result["exact"] &= exact
                result["lines"] += (
                    LineData(key=device.key, origin=origin, bytes=size)
                    for origin, size in lines.split(blocks)
                )
    return result
