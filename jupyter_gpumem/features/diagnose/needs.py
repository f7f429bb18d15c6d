"""Which variables a failed cell needs, judged by its code and that of the functions it calls."""

from __future__ import annotations

import ast
import contextlib
import dis
import linecache
import traceback
import types

from ...core import introspect
from ...core.shell import Shell
from ...memory import retained

_TRAINING = {"backward", "fit", "train", "training_step", "apply_gradients", "grad"}
_APPENDING = {"append", "extend", "add", "insert", "appendleft", "STORE_SUBSCR"}


class Needs:
    def __init__(self, shell: Shell, error: BaseException) -> None:
        self.names: set[str] = set()
        self.accumulated: set[str] = set()  # as in `total += loss`
        self._words: set[str] = set()
        self._shell = shell
        self._seen: set[types.CodeType] = set()
        for cause in retained.causes(error):
            for frame, line in traceback.walk_tb(
                introspect.read(BaseException, "__traceback__", cause)
            ):
                self._words.add(frame.f_code.co_name)
                if frame.f_globals is shell.user_global_ns:
                    self._add_frame(frame.f_code, line)

    @property
    def trains(self) -> bool:
        return not _TRAINING.isdisjoint(self._words)

    @property
    def appends(self) -> bool:
        return not _APPENDING.isdisjoint(self._words)

    def _add_frame(self, code: types.CodeType, line: int) -> None:
        self._add_code(code)
        if code.co_flags & 1:  # a function, and not a cell
            return
        with contextlib.suppress(SyntaxError, ValueError):
            self._add_cell(ast.parse("".join(linecache.getlines(code.co_filename))), line)

    def _add_cell(self, cell: ast.Module, failed_line: int) -> None:
        """IPython runs a cell's statements one by one, and a retry runs the others again."""
        assigned: set[str] = set()
        for statement in cell.body:
            if statement.lineno <= failed_line <= (statement.end_lineno or 0):
                assigned = set()  # from here on, what the cell has made so far is needed too
            nodes = list(ast.walk(statement))
            names = [node for node in nodes if isinstance(node, ast.Name)]
            for name in {n.id for n in names if isinstance(n.ctx, ast.Load)} - assigned:
                self._add_name(name)
            assigned |= {n.id for n in names if isinstance(n.ctx, ast.Store)}
            self._words.update(node.attr for node in nodes if isinstance(node, ast.Attribute))
            targets = (node.target for node in nodes if isinstance(node, ast.AugAssign))
            self.accumulated.update(each.id for each in targets if isinstance(each, ast.Name))

    def _add_code(self, code: types.CodeType) -> None:
        if code in self._seen:
            return
        self._seen.add(code)
        self._words.update(code.co_names)
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._add_name(instruction.argval)
            elif instruction.opname == "STORE_SUBSCR":
                self._words.add(instruction.opname)
            elif type(instruction.argval) is types.CodeType:
                self._add_code(instruction.argval)

    def _add_name(self, name: str) -> None:
        if name in self.names:
            return
        self.names.add(name)
        value = self._shell.user_ns.get(name)
        cls = value if introspect.is_subclass(type(value), (type,)) else type(value)
        for each in (value, *introspect.read(type, "__dict__", cls).values()):
            if type(each) is types.FunctionType and each.__globals__ is self._shell.user_global_ns:
                self._add_code(each.__code__)
