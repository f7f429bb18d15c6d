"""The cell since which a variable has had its memory, judged by the cells' code and changes."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Sequence

from .record import CellRecord, change_of

_FILLING = {"append", "extend", "add", "insert", "update", "setdefault", "to", "cuda"}


def since(name: str, size: int, cells: Sequence[CellRecord], inputs: Sequence[str]) -> str:
    """Such as In[14], or nothing unless the cells that write to it account for its size."""
    first, total = "", 0
    for cell in reversed(cells):
        count, change = cell["execution_count"], change_of(cell)
        if sum(gpu["in_use"] for gpu in cell["gpus"]) < (size - total) / 2:
            break  # the rest of its memory was not there yet, so what came before has gone
        if count is None or count >= len(inputs) or name not in inputs[count]:
            continue
        if change <= -size / 20:  # it was emptied
            break
        if change <= 0:
            continue
        binds, fills = _writes(name, inputs[count])
        if binds or fills:
            first, total = f"In[{count}]", total + change
        if binds or total >= 0.95 * size:
            break
    return first if total >= size / 2 else ""


def _writes(name: str, source: str) -> tuple[bool, bool]:
    """Whether a cell gives the variable a new value, and whether it adds to the one it has."""
    nodes: list[ast.AST] = []
    with contextlib.suppress(SyntaxError, ValueError):
        nodes += ast.walk(ast.parse(source))
    augmented = {each.target for each in nodes if isinstance(each, ast.AugAssign)}
    binds = fills = False
    for node in nodes:
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
            binds, fills = binds or node not in augmented, True
        elif isinstance(node, (ast.Attribute, ast.Subscript)) and _head(node) == name:
            fills |= isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") in _FILLING
    return binds, fills


def _head(node: ast.expr) -> str | None:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
