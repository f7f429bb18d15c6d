"""The history as a chart: inline SVG that needs no script, or a line of blocks for a terminal."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from ...core.messages import Event
from ...core.sizes import MIB, format_bytes, format_change
from ...core.text import Row, Section, printable

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 720, 170, 56, 22, 18
_MOST_ROWS, _MOST_BARS, _MOST_BLOCKS = 8, 160, 72
_BLUE, _RED, _GREEN = "#2f84d6", "#d9534f", "#1fa187"  # these read on light and dark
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
    return f"peak {'' if gpu.exact else 'at least '}{format_bytes(gpu.peak)}"


def _moved(gpu: CellOnGpu) -> int:
    return max(abs(gpu.change), gpu.peak - max(gpu.in_use, gpu.in_use - gpu.change))


def most_changed(title: str, series: Series) -> Section:
    notable = [
        pair for pair in series if _moved(pair[1]) >= MIB or pair[0].event == "out of memory"
    ]
    notable.sort(
        key=lambda pair: (pair[0].event != "out of memory", -abs(pair[1].change), -pair[1].peak)
    )
    rows = []
    for cell, gpu in sorted(notable[:_MOST_ROWS], key=lambda pair: -abs(pair[1].change)):
        line = cell.source.partition("\n")[0]
        clock = time.strftime("%H:%M:%S", time.localtime(cell.started))
        details = ", ".join(filter(None, [_peak(gpu), cell.event, clock]))
        name = f"{cell._name} {line if len(line) < 38 else line[:36] + '…'}"
        rows.append(Row(name, format_change(gpu.change), details))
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
    lines = [f"{title}  in use from {span}, up to {format_bytes(top)}", f"  {bars}"]
    return lines + ([f"  {marks}  ({legend})"] if events else [])


def _text(x: float, y: float, text: str, anchor: str = "middle", fill: str = "currentColor") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{fill}">{text}</text>'


def _rect(x: float, y: float, width: float, height: float, paint: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {paint}/>'


def svg(title: str, series: Series) -> str:
    shown, top, floor = _fewest(series, _MOST_BARS), _top(series), _HEIGHT - _BOTTOM
    step, scale = min(40.0, (_WIDTH - _LEFT) / len(shown)), (floor - _TOP - 12) / top
    width, every, shapes = max(1.0, 0.8 * step), -(-36 // int(step)), []
    for share in (0, 0.5, 1):
        y = floor - share * top * scale
        shapes.append(_rect(_LEFT, y, _WIDTH - _LEFT, 1, 'fill="currentColor" opacity="0.15"'))
        shapes.append(_text(_LEFT - 6, y + 4, format_bytes(int(share * top)), "end"))
    for position, (cell, gpu) in enumerate(shown):
        x, held = _LEFT + position * step + 2, (gpu.in_use + (gpu.cached or 0)) * scale
        tip = f"{cell._name}: {format_change(gpu.change)}, {_peak(gpu)}"
        bar = [
            f"<title>{escape(printable(tip))}</title>",
            _rect(x, floor - held, width, held, f'fill="{_BLUE}" opacity="0.3"'),
            _rect(x, floor - gpu.in_use * scale, width, gpu.in_use * scale, f'fill="{_BLUE}"'),
        ]
        if gpu.exact and gpu.peak > gpu.in_use:
            bar.append(_rect(x, floor - gpu.peak * scale, width, 1.5, 'fill="currentColor"'))
        if cell.event:
            sign, colour = _MARKS[cell.event]
            bar.append(
                _text(
                    x + width / 2,
                    floor - max(held, gpu.peak * scale * gpu.exact) - 4,
                    sign,
                    fill=colour,
                )
            )
        if position % every == 0 and cell.execution_count:
            bar.append(_text(x + width / 2, _HEIGHT - 4, f"[{cell.execution_count}]"))
        shapes.append(f"<g>{''.join(bar)}</g>")
    events = dict.fromkeys(cell.event for cell, _ in shown if cell.event)
    keys = [
        (f'fill="{_BLUE}"', "■", "in use"),
        (f'fill="{_BLUE}" fill-opacity="0.3"', "■", "cached"),
    ]
    keys += [("", "―", "peak"), *((f'fill="{_MARKS[e][1]}"', _MARKS[e][0], e) for e in events)]
    legend = "\N{EM SPACE}".join(
        f"<tspan {paint}>{sign}</tspan> {name}" for paint, sign, name in keys
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="Memory of {title} after each cell" font-size="11" '
        f'style="display:block;width:100%;max-width:{_WIDTH}px;height:auto">'
        f"{_text(0, 12, title, 'start')}{_text(_LEFT, 12, legend, 'start')}{''.join(shapes)}</svg>"
    )
