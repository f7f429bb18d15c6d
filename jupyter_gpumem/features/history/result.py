"""What `history()` and `trace()` return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...core import html, text
from ...core.messages import DeviceKey, by_key
from ...core.sizes import MIB, format_bytes
from ...monitor.local import Local
from . import charts
from .charts import Cell, CellOnGpu
from .record import CellRecord

Indexes = Mapping[DeviceKey, int]
_MOST_LINES = 10


@dataclass(frozen=True)
class Line:
    index: int | None  # of the GPU
    origin: str | None
    bytes: int


@dataclass(frozen=True, repr=False)
class Trace:
    on: bool
    message: str
    execution_count: int | None  # of the latest cell
    lines: list[Line]  # at that cell's peak
    exact: bool

    def _sections(self) -> list[text.Section]:
        sections = []
        for index in dict.fromkeys(each.index for each in self.lines):
            lines = [each for each in self.lines if each.index == index]
            total, unknown = (
                sum(each.bytes for each in lines),
                "made by backward(), or before tracing began",
            )
            rows = [
                text.Row(
                    each.origin or "no line",
                    format_bytes(each.bytes),
                    "" if each.origin else unknown,
                    share=each.bytes / total,
                )
                for each in lines[:_MOST_LINES]
                if each.bytes >= min(MIB, total / 100)
            ]
            summary = (
                f"{'' if self.exact else 'at least '}{format_bytes(total)} on GPU {index}, by line"
            )
            sections.append(text.Section(f"Peak of In[{self.execution_count}]", summary, rows))
        return sections

    def __repr__(self) -> str:
        return text.table([self.message], self._sections())


def _indexes(local: Local) -> Indexes:
    return {key: gpu["index"] for key, gpu in by_key(local.read_gpus(thorough=False)).items()}


def trace(local: Local, on: bool | None = None) -> Trace:
    result = local.run("trace", on=on)
    indexes = _indexes(local) if result["lines"] else {}
    lines = [
        Line(indexes.get(each["key"]), each["origin"], each["bytes"]) for each in result["lines"]
    ]
    return Trace(result["on"], result["message"], result["execution_count"], lines, result["exact"])


@dataclass(frozen=True, repr=False)
class History:
    cells: list[Cell]
    _steps: list[Cell] = field(default_factory=list)  # with the panel's commands between them
    _dropped: int = 0
    _peak: list[text.Section] = field(default_factory=list)

    def _parts(self) -> tuple[dict[str, charts.Series], list[text.Section], list[str]]:
        series = charts.by_gpu(self._steps)
        sections = [charts.most_changed(*each) for each in series.items()] + self._peak
        notes = [f"{self._dropped:,} older cells that changed little are left out."] * bool(
            self._dropped
        )
        return series, sections, notes if series else ["No cell has used GPU memory yet."]

    def __repr__(self) -> str:
        series, sections, notes = self._parts()
        return text.table(
            [line for each in series.items() for line in charts.blocks(*each)], sections, notes
        )

    def _repr_html_(self) -> str:
        series, sections, notes = self._parts()
        return "".join(charts.bars(*each) for each in series.items()) + html.table(
            [], sections, notes
        )


def _cell(record: CellRecord, indexes: Indexes) -> Cell:
    gpus = [
        CellOnGpu(
            indexes.get(g["key"]), g["in_use"], g["cached"], g["change"], g["peak"], g["exact"]
        )
        for g in record["gpus"]
    ]
    return Cell(
        execution_count=record["execution_count"],
        source=record["source"],
        started=record["started"],
        change=sum(each.change for each in gpus),
        peak=sum(each.peak for each in gpus),
        exact=all(each.exact for each in gpus),
        in_use=sum(each.in_use for each in gpus),
        event=record["event"],
        devices=gpus,
    )


def history(local: Local) -> History:
    result, indexes = local.run("history"), _indexes(local)
    steps = [_cell(each, indexes) for each in result["cells"]]
    cells = [each for each in steps if each.source]
    return History(cells, steps, result["dropped"], trace(local)._sections())
