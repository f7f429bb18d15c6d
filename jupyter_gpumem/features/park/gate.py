"""Bringing the tensors back before a cell, and keeping the cell from running if that fails.

An error in one of IPython's events is printed, and the cell runs all the same. Only an AST
transformer can reject a cell, and the kernel then aborts those that are queued.
"""

from __future__ import annotations

import ast
import sys
import threading
import types
from collections.abc import Callable, Mapping

from ...core.shell import Shell
from ...runtime.cells import Cells

_PACKAGE = "jupyter_gpumem"


class Gate:
    """It acts on the user's own cells. A silent request or a widget's callback meets the guard."""

    def __init__(self, cells: Cells, shell: Shell, restore: Callable[[], str | None]) -> None:
        self._shell, self._restore = shell, restore
        self._starting: set[int] = set()  # threads
        cells.before.append(lambda _: self._starting.add(threading.get_ident()))
        cells.after.append(lambda _: self._starting.discard(threading.get_ident()))
        shell.ast_transformers.append(self)

    def visit(self, tree: ast.Module) -> ast.Module:
        if threading.get_ident() in self._starting:
            self._starting.discard(threading.get_ident())
            if needs_tensors(tree, self._shell.user_ns) and (problem := self._restore()):
                raise _rejection(problem)
        return tree


def _rejection(message: str) -> Exception:
    rejected = sys.modules["IPython.core.error"].InputRejected
    members = {"_render_traceback_": lambda _: [f"gpumem: {line}" for line in message.splitlines()]}
    error: Exception = type("StillParked", (rejected,), members)(message)
    return error


def needs_tensors(tree: ast.Module, namespace: Mapping[str, object]) -> bool:
    """False for a cell of our own commands and shell commands, or for one that itself unparks."""
    imported: set[str] = set()
    for statement in tree.body:
        if isinstance(statement, ast.Import) and {a.name for a in statement.names} == {_PACKAGE}:
            imported.update(each.asname or each.name for each in statement.names)
            continue
        if not isinstance(statement, (ast.Expr, ast.Assign)):
            return True
        nodes = list(ast.walk(statement.value))
        names = {each.id for each in nodes if isinstance(each, ast.Name)} - {"print"}
        if names == {"get_ipython"}:
            command = _command(statement.value)
        elif names and all(name in imported or _is_ours(namespace.get(name)) for name in names):
            attributes = {each.attr for each in nodes if isinstance(each, ast.Attribute)}
            command = "unpark" if "unpark" in names | attributes else ""
        else:
            return True
        if command in (None, "unpark"):
            return command is None
    return False


def _is_ours(value: object) -> bool:
    if type(value) is types.FunctionType:
        return str(value.__module__).startswith(f"{_PACKAGE}.")
    return value is not None and value is sys.modules.get(_PACKAGE)


def _command(call: ast.expr) -> str | None:
    """The subcommand in a translated magic. None for a line that may use the user's variables."""
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
        return None
    method = call.func.attr
    words = " ".join(
        str(each.value) for each in call.args if isinstance(each, ast.Constant)
    ).split()
    if method == "run_line_magic" and words[:1] == ["gpumem"]:
        return "".join(words[1:2])
    is_shell = method in ("system", "getoutput") and not any("{" in word for word in words)
    return "" if is_shell or words == ["load_ext", _PACKAGE] else None
