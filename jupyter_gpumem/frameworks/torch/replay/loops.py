"""The step of a hand-written loop, in a cell or a function."""

from __future__ import annotations

import ast
import inspect
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ....core.blueprint import Scope, names_in
from ....core.stand_ins import CannotReplayError
from ...capabilities.replaying import IsUsers, StackFrame
from . import slices
from .specs import torch
from .steps import TorchStep, unwrapped
from .variables import SIZE, LiteralResizer, Variables, is_any, tensors

if TYPE_CHECKING:
    from .runs import Run

_HALF_MADE = "The error left the optimizer's state half made, so first run {}.state.clear()."


class Loop(TorchStep):
    def __init__(self, frames: Sequence[StackFrame], is_users: IsUsers, seconds: float) -> None:
        calls = (n for n, frame in enumerate(frames) if frame.code.co_name == "_call_impl")
        depth = next(calls, len(frames))
        own = [f for f in frames[:depth] if is_users(f.namespace.get("__name__"))]
        block = slices.choose([f for f in own if not f.code.co_name.endswith(("comp>", "expr>"))])
        if block is None:
            raise CannotReplayError("its source is not at hand")
        scope = {k: v for f in (*own, block.frame) for k, v in {**f.namespace, **f.names}.items()}
        known = Variables(scope, is_users)
        cut = slices.Slice(block, known.is_model)
        tree = ast.Module(cut.body, [])
        carried = _carried(tree)
        read = (slices.names(tree, ast.Load) | carried) & scope.keys()
        if not any(map(known.is_model, read)):
            raise CannotReplayError("it runs no model")
        called = known.named_by(read)
        used = called | {name for f in own for name in (*names_in(f.code), *f.names)}
        optimizers = {name for name in used if is_any(scope.get(name), torch.optim.Optimizer)}

        # Of the step's results, only what it carries from pass to pass is needed beforehand.
        results = {name for name in cut.derived if tensors(scope.get(name))}
        totals = {n for n in results & carried if not any(t.dim() for t in tensors(scope[n]))}
        names = (cut.given & (read | called) & scope.keys()) | (results & carried) - totals
        given = {name: scope[name] for name in sorted(names) if not known.is_model(name)}
        state = {name: scope[name] for name in read | optimizers}
        state |= dict.fromkeys(results | given.keys()) | dict.fromkeys(totals, 0)

        passed = [t for f in frames[depth : depth + 1] for t in tensors(dict(f.names)) if t.dim()]
        inputs = [each for each in tensors(given) if each.dim()]
        self.setting, batch, loader = known.batch(block, used, inputs + passed)
        sizes = known.sizes(self.setting, batch, used & (read | called), given)
        self._resize = "\n".join(f"with {slices.TRY}: {each} = {SIZE}" for each in sizes)
        if not (sizes or inputs):
            tree = LiteralResizer(batch).visit(tree)
        self._code = compile(ast.fix_missing_locations(tree), block.frame.code.co_filename, "exec")
        is_cell = not block.frame.code.co_flags & inspect.CO_OPTIMIZED
        # A function's locals go with each call.
        self._forgotten = set() if block.is_loop or is_cell else cut.derived - carried
        self.leftovers = sorted(results | given.keys()) if is_cell else []
        functions = {frame.code.co_name for frame in frames[len(own) :]}
        self.trains = "backward" in {*block.calls(), *called, *functions} or "step" in functions
        self.notes = [_HALF_MADE.format(n) for n in sorted(optimizers) if _is_half_made(scope[n])]
        super().__init__(Scope(block.frame.namespace, state), given, is_users, seconds, batch)
        if not self.shapes and passed:
            self.describe(passed[0].shape)
        self.shapes = " ".join(filter(None, [self.shapes, loader and f"from {loader}"]))

    def run(self, module: types.ModuleType, run: Run) -> None:
        namespace, attempt, stepped = vars(module), _Attempt(), set[int]()
        namespace |= {slices.TRY: attempt, SIZE: run.size}
        for optimizer in run.optimizers:
            optimizer.register_step_post_hook(lambda own, *_: stepped.add(id(own)))
        while True:
            namespace |= run.batch()
            exec(self._resize, namespace)
            stepped.clear()
            try:
                with run.autocast():
                    exec(self._code, namespace)
            except (NameError, AttributeError, TypeError) as error:
                raise attempt.error or error from None  # it lacks the result of a failed statement
            for optimizer in run.optimizers if run.has_backward else ():
                if id(optimizer) not in stepped:  # it steps in an outer loop, or now and then
                    optimizer.step()
            namespace |= dict.fromkeys(self._forgotten)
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
    state = vars(unwrapped(optimizer)).get("state", {})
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
