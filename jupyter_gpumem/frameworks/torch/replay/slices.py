"""Finding the step in the source of a hand-written loop, and cutting away all the rest."""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...capabilities.replaying import StackFrame

TRY = "_gpumem_try"  # the context in which a statement may fail
_LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_MODES = re.compile("no_grad|inference_mode|set_grad_enabled|autocast")
_NO_GRAD = re.compile("no_grad|inference_mode")
_ANCHORS = re.compile("backward|step|zero_grad|unscale_|clip_grad.*")


class Block(NamedTuple):
    """A loop around the failure, or a whole function or cell."""

    frame: StackFrame
    node: Any
    modes: list[ast.expr]  # of the `with` statements and decorators around it, also in its callers

    @property
    def is_loop(self) -> bool:
        return isinstance(self.node, _LOOPS)

    def spans(self, node: ast.AST) -> bool:
        return bool(
            getattr(node, "lineno", 1 << 30) <= self.frame.line <= (getattr(node, "end_lineno", 0))
        )

    def calls(self, node: ast.AST | None = None) -> Iterator[str]:
        """Of the methods, outside the loops and functions that the failure is not in."""
        for child in ast.iter_child_nodes(node or self.node):
            if self.spans(child) or not isinstance(child, (*_LOOPS, *_SCOPES)):
                yield from [_callee(child)] if isinstance(child, ast.Call) else []
                yield from self.calls(child)


def _callee(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def names(node: ast.AST, context: type) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and type(n.ctx) is context}


def choose(frames: Sequence[StackFrame]) -> Block | None:
    """The innermost block that has the backward pass, or in inference the innermost of all."""
    blocks: list[Block] = []
    modes: list[ast.expr] = []
    for frame in frames:
        with contextlib.suppress(SyntaxError, ValueError):
            tree = ast.parse("".join(linecache.getlines(frame.code.co_filename)))
            own = [Block(frame, tree, list(modes))]
            for node in filter(own[0].spans, ast.walk(tree)):  # outermost first
                contexts = [item.context_expr for item in getattr(node, "items", ())]
                contexts += getattr(node, "decorator_list", ())
                modes += (each for each in contexts if _MODES.search(ast.unparse(each)))
                if isinstance(node, ast.FunctionDef) and node.name == frame.code.co_name:
                    own = [Block(frame, node, list(modes))]
                elif isinstance(node, _LOOPS):
                    own.append(Block(frame, node, list(modes)))
            blocks += own
    trains = not any(_NO_GRAD.search(ast.unparse(each)) for each in modes)
    with_backward = [each for each in blocks if trains and "backward" in each.calls()]
    return (with_backward or blocks or [None])[-1]  # type: ignore[list-item]


class Slice:
    """The statements of a block that use a model or its results. The others made its inputs."""

    def __init__(self, block: Block, is_model: Callable[[str], bool]) -> None:
        self._block, self._is_model = block, is_model
        self.derived: set[str] = set()  # the names that these statements bind
        self.given = names(block.node.target, ast.Store) if hasattr(block.node, "target") else set()
        self.given |= {each.arg for each in ast.walk(block.node) if isinstance(each, ast.arg)}
        self.body = self._cut(block.node.body)
        for mode in reversed(block.modes):
            is_called = isinstance(mode, ast.Call)
            item = ast.withitem(mode if is_called else ast.Call(mode, [], []))
            self.body = [ast.With([item], self.body)]

    def _cut(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [kept for each in statements for kept in self._keep(each)]

    def _keep(self, node: Any) -> list[ast.stmt]:
        block = self._block
        has_failed = block.spans(node)
        if isinstance(node, ast.With):
            items = [each for each in node.items if _MODES.search(ast.unparse(each))]
            body = self._cut(node.body)
            return [ast.With(items, body)] if items and body else body
        if isinstance(node, ast.Try):
            return self._cut(node.body)
        if isinstance(node, ast.If):
            return self._branches(node)
        if isinstance(node, ast.Return) and node.value:
            node = ast.copy_location(ast.Expr(node.value), node)
        stored, calls = names(node, ast.Store), list(block.calls(ast.Module([node], [])))
        read = names(node, ast.Load) | (stored if isinstance(node, ast.AugAssign) else set())
        uses_the_model = bool(read & self.derived) or any(map(self._is_model, read))
        if has_failed and not (stored and all(map(self._is_model, stored))):
            self.derived |= stored
            return [node] if uses_the_model else [_optional(node)]
        if "backward" in calls:
            return [node]
        if any(map(self._is_model, stored)):  # it builds a model, which is there already
            return []
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.For)):
            if node.lineno < block.frame.line and not uses_the_model:
                self.given |= stored
                return []
            self.derived |= stored
            return [_optional(node)]
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            runs_a_model = any(map(self._is_model, names(call.func, ast.Load)))
            return [_optional(node)] if runs_a_model or any(map(_ANCHORS.fullmatch, calls)) else []
        return [_optional(node)] if isinstance(node, ast.Delete) else []

    def _branches(self, node: ast.If) -> list[ast.stmt]:
        for branch in (node.body, node.orelse):
            if any(map(self._block.spans, branch)):
                return self._cut(branch)
        if any(isinstance(each, ast.Mod) for each in ast.walk(node.test)):
            return []  # it logs now and then, or steps after accumulating, which is done for it
        body, other = self._cut(node.body), self._cut(node.orelse)
        kept = ast.If(node.test, body or [ast.Pass()], other)
        return [_optional(kept)] if body or other else []


def _optional(node: ast.stmt) -> ast.stmt:
    return ast.With([ast.withitem(ast.Name(TRY, ast.Load()))], [node])
