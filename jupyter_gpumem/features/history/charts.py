"""The history as a chart: boxes that an untrusted notebook shows too, or a line of blocks."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape

from ...core.messages import Event
from ...core.sizes import MIB, format_bytes, format_change
from ...core.text import Row, Section, printable

_HEIGHT = 120
_MOST_ROWS, _MOST_BARS, _MOST_BLOCKS = 8, 160, 72
# These read on light and dark.
_BLUE, _PALE, _RED, _GREEN = "#2f84d6", "#9cc3ea", "#d9534f", "#1fa187"
_MARKS: dict[Event, tuple[str, str]] = {
    "out of memory": ("\N{MULTIPLICATION X}", _RED),
    "free": ("\N{BLACK DOWN-POINTING TRIANGLE}", _GREEN),
    "park": ("P", _GREEN),
}


@dataclass(frozen=True)
class CellOnGpu:
    index: int | None
    in_use: int
    cached: int | None
    change: int
    peak: int
    exact: bool


@dataclass(frozen=True)
class Cell:
    """Its figures are the sums over the GPUs."""

    execution_count: int | None
    source: str
    started: float
    change: int
    peak: int
    exact: bool
    in_use: int
    event: Event | None
    devices: list[CellOnGpu]

    @property
    def _name(self) -> str:
        return f"In[{self.execution_count}]" if self.execution_count else "the panel"


Series = list[tuple[Cell, CellOnGpu]]


def by_gpu(cells: Sequence[Cell]) -> dict[str, Series]:
    found: dict[str, Series] = {}
    for cell in cells:
        for gpu in cell.devices:
            found.setdefault("GPU" if gpu.index is None else f"GPU {gpu.index}", []).append(
                (cell, gpu)
            )
    return dict(sorted(found.items()))


def _peak(gpu: CellOnGpu) -> str:
    """Nothing for a bound that is only what the cell began or ended with."""
    if not gpu.exact and gpu.peak - max(gpu.in_use, gpu.in_use - gpu.change) < MIB:
        return ""
    return f"peak {'' if gpu.exact else 'at least '}{format_bytes(gpu.peak)}"


def _moved(gpu: CellOnGpu) -> int:
    return max(abs(gpu.change), gpu.peak - max(gpu.in_use, gpu.in_use - gpu.change))


def _runs_added_up(series: Series) -> list[tuple[Cell, CellOnGpu, int]]:
    """The runs of one cell as one, under its latest. An error stays by itself."""
    groups: dict[object, Series] = {}
    for cell, gpu in (each for each in series if each[0].event != "park"):  # it changes nothing
        is_apart = cell.event or not cell.source
        groups.setdefault(id(cell) if is_apart else cell.source, []).append((cell, gpu))
    found = []
    for runs in groups.values():
        (cell, gpu), highest = runs[-1], max((gpu for _, gpu in runs), key=lambda each: each.peak)
        change, exact = sum(each.change for _, each in runs), highest.exact
        if (
            max(abs(change), *(_moved(each) for _, each in runs)) >= MIB
            or cell.event == "out of memory"
        ):
            found.append(
                (cell, replace(gpu, change=change, peak=highest.peak, exact=exact), len(runs))
            )
    return found


def most_changed(title: str, series: Series) -> Section:
    notable = sorted(
        _runs_added_up(series),
        key=lambda each: (each[0].event != "out of memory", -abs(each[1].change), -each[1].peak),
    )
    rows = []
    for cell, gpu, runs in sorted(notable[:_MOST_ROWS], key=lambda each: -abs(each[1].change)):
        lines = [each for each in cell.source.splitlines() if each.strip()]
        line = next((each for each in lines if each[:2] != "%%"), "".join(lines[:1]))
        clock = time.strftime("%H:%M:%S", time.localtime(cell.started))
        details = [f"in {runs} runs" * (runs > 1), _peak(gpu), cell.event, clock]
        name = f"{cell._name} {line if len(line) < 38 else line[:36] + '…'}"
        rows.append(Row(name, format_change(gpu.change), ", ".join(filter(None, details))))
    return Section(title, f"{format_bytes(series[-1][1].in_use)} in use now", rows)


def _fewest(series: Series, most: int) -> Series:
    """Each stretch of cells is shown by its most notable one."""
    step = -(-len(series) // most)
    return [
        max(series[start : start + step], key=lambda pair: (bool(pair[0].event), _moved(pair[1])))
        for start in range(0, len(series), step)
    ]


def _top(series: Series) -> int:
    return max(MIB, *(max(gpu.peak, gpu.in_use + (gpu.cached or 0)) for _, gpu in series))


def blocks(title: str, series: Series) -> list[str]:
    shown = _fewest(series, _MOST_BLOCKS)
    top = max(MIB, *(gpu.in_use for _, gpu in shown))
    bars = "".join("_▁▂▃▄▅▆▇█"[-(-8 * gpu.in_use // top)] for _, gpu in shown)
    marks = "".join(_MARKS[cell.event][0] if cell.event else " " for cell, _ in shown)
    span = f"{shown[0][0]._name} to {shown[-1][0]._name}"
    events = dict.fromkeys(cell.event for cell, _ in shown if cell.event)
    legend = ", ".join(f"{_MARKS[each][0]} {each}" for each in events)
    lines = [f"{title}  in use after each cell from {span}, up to {format_bytes(top)}", f"  {bars}"]
    return lines + ([f"  {marks}  ({legend})"] if events else [])


def _box(height: float, style: str = "", text: str = "") -> str:
    return f'<div style="height:{height:.0f}px;{style}">{text}</div>'


def _column(cell: Cell, gpu: CellOnGpu, scale: float, width: float, *, is_named: bool) -> str:
    sign, colour = _MARKS[cell.event] if cell.event else ("", "")
    above = gpu.peak - gpu.in_use if gpu.exact else 0  # the peak's line is that far over the bar
    cached, line = gpu.cached or 0, "border-top:2px solid #8c8c8c;" * (above * scale >= 2)
    boxes = [
        _box(14, f"color:{colour}", sign) * bool(sign),
        _box((above - cached) * scale, line) * (above > cached),
        _box((cached - above) * scale, f"background-color:{_PALE}") * (cached > above),
        _box(min(cached, above) * scale, f"background-color:{_PALE};{line * (above <= cached)}"),
        _box(max(1, gpu.in_use * scale), f"background-color:{_BLUE}"),
        _box(14, "white-space:nowrap", f"{cell.execution_count or ''}" * is_named),
    ]
    tip = ", ".join(filter(None, [f"{cell._name}: {format_change(gpu.change)}", _peak(gpu)]))
    style = f"display:inline-block;vertical-align:bottom;text-align:center;width:{0.8 * width:.2f}%"
    return (
        f'<div title="{escape(printable(tip))}" style="{style};margin-right:{0.2 * width:.2f}%">'
        f"{''.join(boxes)}</div>"
    )


def bars(title: str, series: Series) -> str:
    shown, top = _fewest(series, _MOST_BARS), _top(series)
    width, every = min(6.0, 99 / len(shown)), -(-len(shown) // 18)
    columns = (
        _column(cell, gpu, _HEIGHT / top, width, is_named=n % every == 0)
        for n, (cell, gpu) in enumerate(shown)
    )
    keys = [("■", _BLUE, "in use"), ("■", _PALE, "cached"), ("―", "#8c8c8c", "peak")]
    keys += ((*_MARKS[e], e) for e in dict.fromkeys(cell.event for cell, _ in shown) if e)
    legend = "&emsp; ".join(
        f'<span style="color:{c}">{sign}</span>&#160;{name}' for sign, c, name in keys
    )
    return (
        '<div style="max-width:720px;font-size:11px;line-height:14px">'
        f"<div>{title} after each cell, up to {format_bytes(top)}&emsp;{legend}</div>"
        f'<div role="img" aria-label="Memory of {title}" style="margin:4px 0;white-space:nowrap">'
        f"{''.join(columns)}</div></div>"
    )
