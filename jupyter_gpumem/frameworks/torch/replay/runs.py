"""One run of a step on copies of its objects, and the trial that is made of two such runs."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import gc
import os
import re
import traceback
from collections.abc import Collection, Iterator
from typing import Any, Protocol

from ....core import collector, patches, quarantine
from ....core.blueprint import Blueprint
from ....core.messages import Role
from ....core.sizes import MIB, format_bytes
from ....core.stand_ins import CannotReplayError
from ...capabilities.replaying import Change, Trial
from . import checkpointing, fakes, specs, strays
from .allocator import Allocator, Sum
from .real import Rehearsal
from .specs import Spec, torch
from .traces import Trace

_LAZY_KERNELS = 256 * MIB  # a card loads them as they are first used
_SPARE, _LARGER = 32 * MIB, 1.04
# A later pass may hold a little more, such as a mask that only some batches need. Cut from a large
# cached segment, that little makes the whole segment useless for the logits that it was made for.
_LATER = 0.02
_CUDNN = re.compile("convolution|_cudnn_rnn|_thnn_fused_(lstm|gru)_cell")
_UNMODELLED = re.compile("cudaMallocAsync|max_split_size_mb|roundup_power2|max_non_split")


class Replayed(Protocol):
    batch: int
    tokens: int
    state: Blueprint
    inputs: Blueprint
    moves_to_gpu: bool
    passes: int | None  # in all, if each is larger than the one before

    @property
    def ordinal(self) -> int: ...

    def run(self, state: Any, run: Run) -> None: ...


class _Enough(BaseException):
    pass


class Run:
    """What a step is given. It loops until `end_pass` raises."""

    def __init__(
        self, step: Replayed, size: int, changes: Collection[Change], tensors: Any
    ) -> None:
        self.size, self.changes, self.device = size, changes, torch.device("cuda", step.ordinal)
        self.is_real = isinstance(tensors, Rehearsal)
        self.modules: list[Any] = []
        self.optimizers: list[Any] = []
        self.roles = collections.Counter[Role]()
        self._step, self._tensors, self._done = step, tensors, 0

    def _place(self, spec: Spec) -> Any:
        moves = self._step.moves_to_gpu and spec.storage.device.type != "cuda"
        return self.device if moves else spec.storage.device

    def _kept(self, spec: Spec) -> Any:
        made = self._tensors.tensor(spec, self._place(spec), is_new=False)
        made.requires_grad_(spec.requires_grad)
        if spec.grad and spec.grad.storage.address():  # the user may have cleared it since
            made.grad = self._kept(spec.grad)
        return made

    def _input(self, spec: Spec) -> Any:
        tokens = self._step.tokens * ("sequence" in self.changes)
        with fakes.unfaked():
            resized = specs.resized(spec, self._step.batch, self.size, tokens)
        made = self._tensors.tensor(resized, self._place(spec), is_new=True)
        if spec.is_slice and spec.storage.address():
            self._tensors.forget(made)
        return made.requires_grad_(spec.requires_grad)

    def batch(self) -> Any:
        return self._step.inputs.build(self._input)[0]

    def autocast(self) -> Any:
        is_on = "bf16" in self.changes
        return torch.autocast("cuda", torch.bfloat16) if is_on else contextlib.nullcontext()

    def end_pass(self) -> None:
        self._done += 1
        if not self.is_real:
            self._tensors.trace.passes.append([])
            self._count_roles()
        wanted = (3 if self.is_real else 2) if self._step.passes is None else 5
        if self._done >= wanted and not (self.is_real and self._step.passes):
            self._finish()  # before the frames let go of what they hold
            raise _Enough

    def _count_roles(self) -> None:
        weights = {id(p): p for module in self.modules for p in module._parameters.values()}
        weights.pop(id(None), None)
        on_gpu = [each for each in weights.values() if each.is_cuda]
        state = fakes.tensors_in([list(each.state.values()) for each in self.optimizers])
        trained = [each for each in on_gpu if each.requires_grad and self.has_backward]
        found = {"weights": on_gpu, "gradients": trained, "optimizer": state}
        self.roles.clear()
        self.roles.update({role: sum(t.nbytes for t in each) for role, each in found.items()})  # type: ignore[misc]

    @property
    def has_backward(self) -> bool:
        return self._backward.count > 0

    def go(self) -> None:
        self._backward = _Backward()
        with contextlib.ExitStack() as stack:
            stack.enter_context(_undisturbed(self.device))
            stack.enter_context(self._tensors.running())
            stack.callback(self.modules.clear)
            stack.callback(self.optimizers.clear)
            state, objects = self._step.state.build(self._kept)
            self.modules += (each for each in objects if issubclass(type(each), torch.nn.Module))
            kind = torch.optim.Optimizer
            self.optimizers += (
                o for o in objects if issubclass(type(o), kind) and "state" in vars(o)
            )
            del objects
            self._prepare()
            stack.enter_context(self._backward)
            stack.enter_context(contextlib.nullcontext() if self.is_real else fakes.Reads())
            with contextlib.suppress(_Enough):
                self._step.run(state, self)
                self._finish()

    def _finish(self) -> None:
        if not self.is_real:
            self._tensors.trace.finish()

    def _prepare(self) -> None:
        for members in [each.__dict__ for each in self.modules]:
            if type(members.get("batch_size")) is int and members["batch_size"] == self._step.batch:
                members["batch_size"] = self.size
        for optimizer in self.optimizers:
            most = max(map(len, optimizer.state.values()), default=0)
            is_whole = all(len(each) == most > 1 or most == 1 for each in optimizer.state.values())
            if "optimizer" in self.changes or self._step.moves_to_gpu or not is_whole:
                optimizer.state.clear()
            for group in optimizer.param_groups if "optimizer" in self.changes else ():
                group.update({"fused": True, "foreach": False} if "fused" in group else {})
        for each in [*self.modules, *self.optimizers] if "accumulation" in self.changes else ():
            vars(each)["zero_grad"] = lambda *_, **__: None  # so the gradients stay through a pass
        if "checkpointing" in self.changes:
            checkpointing.enable(checkpointing.choose(self.modules))


class _Backward(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """It runs outside any autocast, as on its own thread."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.Tensor.backward, torch.autograd.backward):
            return func(*args, **(kwargs or {}))
        self.count += 1
        torch.clear_autocast_cache()
        with torch.autocast("cuda", enabled=False):
            return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _undisturbed(device: Any) -> Iterator[None]:
    def refuse(*_: object, **__: object) -> None:
        raise CannotReplayError("it writes a file")

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.cuda.device(device))
        stack.enter_context(torch.random.fork_rng([device]))
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(patches.swapped(torch.serialization, "_open_zipfile_writer", refuse))
        stack.enter_context(collector.paused())  # or two runs would free garbage at other moments
        stack.enter_context(quarantine.quarantined())
        yield


def _reason(error: Exception, batch: int) -> str:
    if isinstance(error, CannotReplayError):
        return str(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    text = str(error).partition("\n")[0][:200].rstrip(".")
    raised = f"{type(error).__name__} in {last.name}()"
    return f"a copy of it, at a batch of {batch}, raised {raised}: {text}"


def check(step: Replayed, batch: int) -> bool:
    try:
        Run(step, batch, (), Rehearsal()).go()
    except torch.cuda.OutOfMemoryError:
        fits = False
    except Exception as error:
        raise CannotReplayError(_reason(error, batch)) from None
    else:
        fits = True
    gc.collect()
    torch.cuda.empty_cache()
    return fits


class Replay(Trial):
    def __init__(
        self,
        step: Replayed,
        changes: Collection[Change],
        released: Collection[int],
        cap: int | None,
        taken: int,
    ) -> None:
        settings = " ".join(os.environ.get(f"PYTORCH_{n}ALLOC_CONF", "") for n in ("CUDA_", ""))
        if found := _UNMODELLED.search(settings):
            raise CannotReplayError(f"the allocator's setting {found[0]} is not modelled")
        free, _ = torch.cuda.mem_get_info(step.ordinal)
        self._segments = [s for s in torch.cuda.memory_snapshot() if s["device"] == step.ordinal]
        self._model = Sum if "expandable_segments:True" in settings else Allocator
        self._on_gpu = free + sum(each["total_size"] for each in self._segments) - taken
        self.available = min(self._on_gpu, cap - taken if cap else self._on_gpu)
        self._step, self._changes, self._released = step, changes, released
        self.assumed, self.margin = [], 0.1
        # At a batch of 1, operations take short cuts.
        self._traces = [
            self._trace(size) for size in ((2, step.batch) if step.batch > 2 else (2, 4))
        ]
        small, large = self._traces
        if sum(large.sizes) <= sum(small.sizes):
            raise CannotReplayError("its memory does not grow with what seems to be its batch")
        if step.passes is None and (kept := large.kept_by_last_pass()) > _SPARE:
            self.assumed.append(f"Each pass keeps {format_bytes(kept)} more, so a long run fails.")
        start = Sum(self._segments, 0).at_start
        own = {*released, *large.existing.values()}
        self.others = sum(block.size for address, block in start.items() if address not in own)

    def _trace(self, batch: int) -> Trace:
        passes = self._step.passes
        trace = Trace(batch, remaining=passes and max(0, passes - 5))
        recorder = fakes.Recorder(trace, torch.device("cuda", self._step.ordinal))
        run, reason = Run(self._step, batch, self._changes, recorder), None
        try:
            run.go()
        except Exception as error:
            reason = _reason(error, batch)
        finally:
            strays.follow(recorder.fakes)
        if reason:
            raise CannotReplayError(reason)
        for is_backward, n in trace.workspaces.items():
            trace.sizes[n] = _workspaces(self._segments)[is_backward]
        self.roles = +run.roles
        self.assumed = sorted({*self.assumed, *recorder.assumed})
        # cuDNN's workspaces are not seen. One call in each pass is a transformer's patches.
        if sum(n for name, n in recorder.operations.items() if _CUDNN.fullmatch(name)) > 2:
            self.margin = 0.2
        return trace

    def _at(self, batch: int) -> Trace:
        if known := next((each for each in self._traces if each.batch == batch), None):
            return known
        self._traces.sort(key=lambda each: each.batch)
        above = next((n for n, each in enumerate(self._traces) if each.batch > batch), -1) or 1
        low, high = self._traces[above - 1], self._traces[above]
        if low.passes == high.passes:
            return low.between(high, batch)
        self._traces.append(self._trace(batch))  # slow, but right
        return self._traces[-1]

    def refine(self, batch: int) -> bool:
        """Far beyond two traces, a step may take other paths."""
        if is_beyond := batch > 1.25 * max(each.batch for each in self._traces):
            self._traces.append(self._trace(batch))
        return is_beyond

    def peak(self, batch: int) -> int:
        total = Sum(self._segments, 1 << 62)
        self._at(batch).run(total, self._released)
        return total.peak

    def fits(self, batch: int, *, carefully: bool = False) -> bool:
        trace = self._at(batch)
        tries = [(trace, self.available, True)]
        if carefully:  # where the holes lie turns on small things
            less = min(self.available - _SPARE, self._on_gpu - _LAZY_KERNELS)
            tries += [(trace, less, True), (trace, less, False)]
            extra = int(_LATER * min(self.available, trace.medium_bytes()))
            tries.append((dataclasses.replace(trace, extra=extra), self.available, True))
            low, high = self._traces[0], self._traces[-1]
            if low.passes == high.passes:
                tries.append((low.between(high, batch * _LARGER), self.available, False))
        return all(
            each.run(self._model(self._segments, capacity, rising=rising), self._released)
            for each, capacity, rising in tries
        )


def _workspaces(segments: list[Any]) -> dict[bool, int]:
    """What cuBLAS has yet to take, by whether it is for the backward thread. It never goes."""
    size = 32 * MIB if torch.cuda.get_device_capability()[0] >= 9 else 8 * MIB + MIB // 8
    blocks = (block for each in segments for block in each["blocks"])
    there = sum(b["state"] != "inactive" and b["requested_size"] == size for b in blocks)
    return {False: size * (there < 1), True: size * (there < 2)}
