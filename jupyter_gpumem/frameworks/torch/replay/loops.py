"""The step of a hand-written loop, in a cell or a function."""

from __future__ import annotations

import ast
import re
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ....core import introspect
from ....core.blueprint import Scope, names_in
from ....core.stand_ins import CannotReplayError
from ...capabilities.replaying import IsUsers, StackFrame
from . import slices
from .specs import torch
from .steps import TorchStep

if TYPE_CHECKING:
    from .runs import Run

_SIZE = "_gpumem_size"
_BATCH_SIZE = re.compile(r"(?i)(\w*_)?(batch(_?size|_?sz)?|bsz?|b)")
_HALF_MADE = "The error left the optimizer's state half made, so first run {}.state.clear()."


def _parts(value: Any, is_users: IsUsers, depth: int = 4) -> Iterator[Any]:
    """A value, and what it holds or its code names, a few levels down."""
    yield value
    cls, members = type(value), []
    if cls in (list, tuple):
        members = value[:20]
    elif introspect.is_subclass(cls, (dict,)):
        members = list(dict.values(value))[:20]
    elif cls is types.MethodType:
        members = [value.__func__, value.__self__]
    elif cls is types.FunctionType:
        own = value.__globals__ if is_users(value.__globals__.get("__name__")) else {}
        members = [own[name] for name in names_in(value.__code__) if name in own]
        members += [vars(value).get("__wrapped__")]
        members += [c.cell_contents for c in value.__closure__ or () if c != types.CellType()]
    elif not introspect.is_subclass(cls, (torch.nn.Module, torch.Tensor, type, types.ModuleType)):
        members = list(vars(value).values())[:40] if introspect.is_plain(cls) else []
    for each in members if depth else ():
        yield from _parts(each, is_users, depth - 1)


def _is(value: object, *classes: type) -> bool:
    return introspect.is_subclass(type(value), classes)


class Loop(TorchStep):
    def __init__(self, frames: Sequence[StackFrame], is_users: IsUsers, seconds: float) -> None:
        calls = (n for n, frame in enumerate(frames) if frame.code.co_name == "_call_impl")
        depth = next(calls, len(frames))
        own = [f for f in frames[:depth] if is_users(f.namespace.get("__name__"))]
        block = slices.choose([f for f in own if not f.code.co_name.endswith(("comp>", "expr>"))])
        if block is None:
            raise CannotReplayError("its source is not at hand")
        scope = {k: v for f in (*own, block.frame) for k, v in {**f.namespace, **f.names}.items()}
        self._scope, self._is_users = scope, is_users
        cut = slices.Slice(block, self._is_model)
        tree = ast.Module(cut.body, [])
        read = slices.names(tree, ast.Load) | (slices.names(tree, ast.Store) - cut.derived)
        read |= {
            n.target.id
            for n in ast.walk(tree)
            if isinstance(n, ast.AugAssign) and type(n.target) is ast.Name
        }
        if not any(map(self._is_model, read)):
            raise CannotReplayError("it runs no model")
        called = {name for each in read & scope.keys() for name in self._named_by(scope[each])}
        given = {n: scope[n] for n in sorted(cut.given & (read | called) & scope.keys())}
        given = {name: value for name, value in given.items() if not self._is_model(name)}
        mentioned = {n for f in own for n in (*names_in(f.code), *f.names) if n in scope}
        optimizers = {n for n in mentioned if _is(scope[n], torch.optim.Optimizer)}
        # Of the step's results, only those that it carries from pass to pass are needed.
        results = {
            n for n in cut.derived & scope.keys() if next(self._tensors(scope[n]), None) is not None
        }
        totals = {
            n: 0 for n in results & read if _is(scope[n], torch.Tensor) and not scope[n].dim()
        }
        carried = {n: scope[n] for n in results & _carried(tree) if n not in totals}
        state = {n: scope[n] for n in (read | optimizers) & scope.keys() - results - given.keys()}
        state |= dict.fromkeys(results | given.keys()) | dict.fromkeys(
            totals.keys() & _carried(tree), 0
        )
        given = carried | given
        shown = [t for f in frames[depth : depth + 1] for t in self._tensors(dict(f.names))]
        tensors = [t for t in (*self._tensors(given), *shown) if t.dim()]
        self.setting, batch = self._setting(block, mentioned | called, tensors)
        self._sized = [
            name
            for name in (read | called) & scope.keys()
            if type(scope[name]) is int
            and scope[name] == batch
            and (
                name == self.setting or _BATCH_SIZE.fullmatch(name) or (name in given and batch > 1)
            )
        ]
        is_literal = not self._sized and not any(batch in t.shape for t in self._tensors(given))
        tree = _Resizer(batch, is_literal).visit(tree)
        self._code = compile(ast.fix_missing_locations(tree), block.frame.code.co_filename, "exec")
        self._lasts = block.is_loop or isinstance(block.node, ast.Module)  # or its locals go
        self._derived = cut.derived - state.keys() | results
        is_cell = not block.frame.code.co_flags & 1
        self.leftovers = sorted(results | given.keys()) if is_cell else []
        self.trains = any(f.code.co_name in ("backward", "step") for f in frames) or (
            "backward" in block.calls() or "backward" in called
        )
        self.notes = [_HALF_MADE.format(n) for n in sorted(optimizers) if _is_half_made(scope[n])]
        del self._scope
        super().__init__(Scope(block.frame.namespace, state), given, is_users, seconds, batch)
        self.batch = batch
        if not self.shapes and tensors:
            self.describe(tensors[0].shape)

    def _tensors(self, value: object) -> Iterator[Any]:
        return (each for each in _parts(value, lambda _: False) if _is(each, torch.Tensor))

    def _named_by(self, value: object) -> Iterator[str]:
        for each in _parts(value, self._is_users):
            if type(each) is types.FunctionType and self._is_users(each.__module__):
                yield from names_in(each.__code__)

    def _is_model(self, name: str) -> bool:
        parts = _parts(self._scope.get(name), self._is_users)
        kinds = torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler
        return any(_is(each, *kinds) for each in parts)

    def _setting(self, block: slices.Block, names: set[str], tensors: list[Any]) -> tuple[str, int]:
        """The loop's DataLoader, or an integer that is named like a batch size, or any integer."""
        scope, sizes = self._scope, {size for each in tensors for size in each.shape}
        source = slices.names(block.node.iter, ast.Load) if hasattr(block.node, "iter") else set()
        loaders = (p for name in source for p in _parts(scope.get(name), self._is_users, 1))
        found = [
            ("batch_size", p.batch_size) for p in loaders if _is(p, torch.utils.data.DataLoader)
        ]
        counters = slices.names(block.node.target, ast.Store) if source else set()
        numbers = [
            (n, scope[n]) for n in sorted(names & scope.keys() - counters) if type(scope[n]) is int
        ]
        found += [(name, size) for name, size in numbers if _BATCH_SIZE.fullmatch(name)]
        first = tensors[0].shape[0] if tensors else None
        found += [(name, size) for name, size in numbers if size == first != 1]
        found = [each for each in found if each[1] in sizes or (not sizes and each[1])]
        if not (found or first):
            raise CannotReplayError("no batch was found among its inputs")
        return found[0] if found else ("", first)  # type: ignore[return-value]

    def run(self, module: types.ModuleType, run: Run) -> None:
        namespace, attempt, stepped = vars(module), _Attempt(), set[int]()
        namespace |= {slices.TRY: attempt, _SIZE: run.size}
        for optimizer in run.optimizers:
            optimizer.register_step_post_hook(lambda own, *_: stepped.add(id(own)))
        while True:
            namespace |= run.batch() | dict.fromkeys(self._sized, run.size)
            stepped.clear()
            try:
                with run.autocast():
                    exec(self._code, namespace)
            except (NameError, AttributeError, TypeError) as error:
                raise attempt.error or error from None  # it lacks the result of a failed statement
            for optimizer in run.optimizers if run.has_backward else ():
                if id(optimizer) not in stepped:  # it steps in an outer loop, or now and then
                    optimizer.step()
            namespace |= {} if self._lasts else dict.fromkeys(self._derived)
            run.end_pass()


def _carried(tree: ast.Module) -> set[str]:
    """The names that are read before they are bound, and so come from the pass before."""
    found, bound = set[str](), set[str]()
    simple = [n for n in ast.walk(tree) if isinstance(n, ast.stmt) and not hasattr(n, "body")]
    for node in sorted(
        simple, key=lambda n: (getattr(n, "lineno", 0), getattr(n, "col_offset", 0))
    ):
        stored = slices.names(node, ast.Store)
        read = slices.names(node, ast.Load) | (stored if isinstance(node, ast.AugAssign) else set())
        found |= read - bound
        bound |= stored
    return found


def _is_half_made(optimizer: Any) -> bool:
    state = vars(optimizer).get("state", {})
    sizes = set(map(len, state.values()))
    return len(sizes) > 1 or any(
        set(each) in ({"step"}, {"step", "exp_avg"}) for each in state.values()
    )


class _Attempt:
    """Around a statement that the step may be able to do without, such as one for a metric."""

    error: BaseException | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, torch.cuda.OutOfMemoryError):
            return False
        self.error = self.error or CannotReplayError(str(error).partition("\n")[0][:200])
        return True


class _Resizer(ast.NodeTransformer):
    """It puts the new batch size in place of `config.batch_size`, or of the number itself."""

    def __init__(self, batch: int, is_literal: bool) -> None:
        self._batch, self._is_literal = batch, is_literal

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        is_size = self._is_literal and type(node.value) is int and node.value == self._batch
        self._is_literal &= not is_size  # only the first
        return ast.Name(_SIZE, ast.Load()) if is_size else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr == "batch_size" and isinstance(node.ctx, ast.Load):
            return ast.Name(_SIZE, ast.Load())
        return self.generic_visit(node)
