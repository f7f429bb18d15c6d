"""The loops around a line, by the shape of their code. No name in it has a meaning here."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import tokenize
import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..park.reach import DYNAMIC, path_of, used_by

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)


class Loops(NamedTuple):
    added_to: set[str]  # the paths of what each pass adds to
    assigned: set[str]  # the names that each pass gives a new value
    stale: set[str]  # those that still have the value of the pass before
    one_step: set[str]  # those whose graph is begun anew for each backward pass, which needs it
    in_comprehension: bool
    on_line: set[str]  # the paths that the line reads
    made: set[str]  # the names that earlier statements of a cell, or this compound one, have bound
    # The failed lines are the outermost loop, or without one the statement.
    start: int
    first_line: str
    needed: set[str]  # the names that they read and do not bind
    earlier: set[str]  # those that only the lines before them bind
    later: set[str]  # those that the lines after them read, or a function that those may call


def around(code: types.CodeType, line: int, timed: str) -> Loops:
    """`timed` is the source of what runs under %%time."""
    is_timed = code.co_filename in ("<timed exec>", "<timed eval>")
    lines = timed.splitlines(keepends=True) if is_timed else linecache.getlines(code.co_filename)
    tree = _parse(code, lines)
    enclosing = [n for n in ast.walk(tree) if _spans(n, line)]
    nodes = [node for loop in enclosing if isinstance(loop, _LOOPS) for node in ast.walk(loop)]
    stores = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    statement = [node for node in enclosing if isinstance(node, ast.stmt)][-1:]
    is_shared = sum(map(_is_simple, (n for n in enclosing if isinstance(n, ast.stmt)))) > 1
    done = [s for s in tree.body if s.lineno <= line and not (s in statement and _is_simple(s))]
    failed = [*(each for each in enclosing if isinstance(each, _LOOPS)), *statement][:1]
    start, end = (failed[0].lineno, failed[0].end_lineno or line) if failed else (0, 0)
    scope = [tree, *(each for each in enclosing if isinstance(each, _FUNCTIONS))][-1]
    bound = list(_bound(getattr(scope, "body", [])))
    inside = {node.id for node in bound if start <= node.lineno <= end}
    changed = [node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign)]
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    read = [node for node in names if isinstance(node.ctx, ast.Load) or node in changed]
    after = {node.id for node in read if node.lineno > end}
    return Loops(
        added_to=set(filter(None, map(_added_to, nodes))),
        assigned={node.id for node in stores},
        stale={n.id for n in stores} - {n.id for n in stores if n.lineno < line + is_shared},
        one_step=_one_step(tree, enclosing),
        in_comprehension=any(isinstance(node, _COMPREHENSIONS) for node in enclosing),
        on_line={path for each in statement for path in used_by(ast.unparse(each))},
        made={node.id for node in _bound(done)},
        start=start,
        first_line="".join(lines[start - 1 : start]),
        needed={node.id for node in read if start <= node.lineno <= end} - inside,
        earlier={node.id for node in bound if node.lineno < start} - inside,
        later=_in_closures(scope) | ({node.id for node in bound} if after & DYNAMIC else after),
    )


def _in_closures(scope: ast.AST) -> set[str]:
    """The names that its inner functions read from it, and those that are declared nonlocal."""
    found = set[str]()
    for node in ast.walk(scope):
        if isinstance(node, ast.Nonlocal):
            found.update(node.names)
        elif isinstance(node, (*_FUNCTIONS, ast.Lambda)) and node is not scope:
            parameters = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
            found |= _names(node, ast.Load) - parameters - _names(node, ast.Store)
    return found


def _bound(statements: Iterable[ast.AST]) -> Iterator[ast.Name]:
    """Without the locals of the functions, classes and comprehensions that they define."""
    pending = list(statements)
    for node in pending:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef, *_COMPREHENSIONS)):
            pending += ast.iter_child_nodes(node)


def _names(node: ast.AST, context: type) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and type(n.ctx) is context}


def _one_step(tree: ast.AST, enclosing: list[ast.AST]) -> set[str]:
    """As a hidden state is over time steps. It is judged in the innermost block with a backward."""
    for block in reversed([tree, *(each for each in enclosing if isinstance(each, _LOOPS))]):
        nodes = [block]
        for node in nodes:
            children = ast.iter_child_nodes(node)
            nodes += (c for c in children if c in enclosing or not isinstance(c, _LOOPS))
        ends = [n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr == "backward"]
        if not ends:
            continue
        needed = {name for each in ends for name in _names(each, ast.Load)}
        flows = [n for n in nodes if isinstance(n, (ast.Assign, ast.AugAssign, ast.Expr))]
        for node in sorted(flows, key=lambda each: (-each.lineno, -each.col_offset)):
            if needed & (_names(node, ast.Store) | {_added_to(node)}):
                needed |= _names(node, ast.Load)
        assigned = (n for n in flows if isinstance(n, ast.Assign))
        anew = {name for n in assigned for name in _names(n, ast.Store) - _names(n, ast.Load)}
        return needed if block is tree else needed & anew
    return set()


def _is_simple(statement: ast.stmt) -> bool:
    return not hasattr(statement, "body")


def _spans(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0))


def _added_to(node: ast.AST) -> str | None:
    """As in `a.anything(b)` for its effect, `a[k] = b`, `a += b` and `a = join([a, b])`."""
    target: ast.AST | None = None
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and node.value.args:
        target = node.value.func.value if isinstance(node.value.func, ast.Attribute) else None
    elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        target = node.value
    elif isinstance(node, ast.AugAssign):
        target = node.target
    elif isinstance(node, ast.Assign):
        groups = (n for n in ast.walk(node.value) if isinstance(n, (ast.List, ast.Tuple)))
        joined = {path_of(item) for group in groups for item in group.elts}
        target = node.targets[0] if path_of(node.targets[0], stored=True) in joined else None
    while isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Constant):
        target = target.value
    return path_of(target, stored=True) if target else None


def _parse(code: types.CodeType, lines: list[str]) -> ast.Module:
    """A whole cell, but only the one function of a library's file, which may be long."""
    with contextlib.suppress(SyntaxError, ValueError, IndexError, tokenize.TokenError):
        if code.co_name.startswith("<"):
            return ast.parse("".join(lines))
        block = "".join(inspect.getblock(lines[code.co_firstlineno - 1 :]))
        tree = ast.parse(("if 1:\n" if block[0].isspace() else "\n") + block)
        return ast.increment_lineno(tree, code.co_firstlineno - 2)
    return ast.Module([], [])
