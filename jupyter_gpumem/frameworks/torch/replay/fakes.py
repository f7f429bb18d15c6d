"""Running operations on fake tensors, and recording what they would allocate on the GPU."""

from __future__ import annotations

import collections
import contextlib
import importlib
import time
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

from ....core import patches
from ....core.stand_ins import CannotReplayError
from . import scratch
from .specs import Describer, Spec, has_indices, torch
from .traces import Trace

_fake: Any = importlib.import_module("torch._subclasses.fake_tensor")
_dispatch: Any = importlib.import_module("torch.utils._python_dispatch")
_tree: Any = importlib.import_module("torch.utils._pytree")
_aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default
VALUES = "_gpumem_values"  # on a fake tensor: its values on the CPU, where they are known
_SECONDS = 120
_GUESS = "Where the step branches or masks on what it computes, false and a full mask were assumed."


unfaked = _dispatch._disable_current_modes


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [t for each in value for t in tensors_in(each)] if isinstance(value, (list, tuple)) else []
    )


class Recorder(_dispatch.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, trace: Trace, device: Any) -> None:
        super().__init__()
        self.trace, self.device, self.assumed = trace, device, set[str]()
        self.operations, self.fakes = collections.Counter[str](), list[weakref.ref[Any]]()
        self._mode = _fake.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}  # by storage
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._deadline = time.thread_time() + _SECONDS

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # These allocate a real tensor, for which there may be no room.
            for name in ("init_gpu_context", "init_cuda_context"):
                stack.enter_context(patches.swapped(_fake, name, lambda *_: None))
            # Real parameters get the fast path of optimizers and clipping, which takes more memory.
            for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
                kinds = getattr(importlib.import_module(module), "_foreach_supported_types", [])
                stack.callback(kinds.remove, _fake.FakeTensor)
                kinds.append(_fake.FakeTensor)
            stack.enter_context(self._mode)
            stack.enter_context(self)
            stack.callback(self._live.clear)
            yield

    def tensor(self, spec: Spec, device: Any, *, is_new: bool) -> Any:
        """Unless it `is_new`, it shares its storage, which may be on the GPU already."""
        with unfaked(), torch._C.DisableTorchFunction():
            storage = None if is_new else self._storages.get(id(spec.storage))
            if storage is None:
                storage = torch.UntypedStorage(spec.storage.bytes, device="meta")
                self._storages[id(spec.storage)] = storage
            meta = torch.empty(0, dtype=spec.dtype, device="meta")
            meta.set_(storage, spec.offset, spec.shape, spec.stride)
            made = _fake.FakeTensor(self._mode, meta, device)
            setattr(made, VALUES, None if spec.values is None else spec.values.clone())
        if spec.is_parameter:
            made._is_param = True
        address = None if is_new else spec.storage.address()
        if (n := self._follow(made)) is not None and address is not None:
            self.trace.existing[n] = address
        return made

    def forget(self, tensor: Any) -> None:
        """It is a slice of something that is on the GPU anyway."""
        if known := self._live.get(tensor.untyped_storage()._cdata):
            self.trace.sizes[known[0]] = 0

    def _allocate(self, size: int) -> int:
        self.trace.sizes.append(size)
        self.trace.passes[-1].append(len(self.trace.sizes) - 1)
        return len(self.trace.sizes) - 1

    def _follow(self, tensor: Any, least: int = 0) -> int | None:
        """Record a tensor's storage, if it is new, and its end."""
        storage = tensor.untyped_storage()
        if (key := storage._cdata) in self._live:
            n = self._live[key][0]
            self.trace.sizes[n] = self.trace.sizes[n] and max(self.trace.sizes[n], storage.nbytes())
            return None
        self.fakes.append(weakref.ref(storage))
        if tensor.fake_device.type != "cuda":
            return None
        if tensor.fake_device != self.device:
            raise CannotReplayError("it uses several GPUs")
        n = self._allocate(max(storage.nbytes(), least, 1))
        live, passes = self._live, self.trace.passes
        live[key] = n, weakref.ref(storage, lambda _: passes[-1].append(~live.pop(key)[0]))
        return n

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return args[0].fake_device
        if time.thread_time() > self._deadline:
            raise CannotReplayError(f"two passes of it take more than {_SECONDS} s")
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = tensors_in([args, kwargs])
        if any(type(each) is not _fake.FakeTensor for each in given):
            args, kwargs = _tree.tree_map_only(torch.Tensor, self._as_fake, (args, kwargs))
            given = tensors_in([args, kwargs])
            if name.startswith("lift_fresh"):
                return args[0]
        is_known = all(getattr(each, VALUES, None) is not None for each in given)
        try:
            result = self._on_values(func, name, args, kwargs, is_known)
            result = func(*args, **kwargs) if result is NotImplemented else result
        except (_fake.DynamicOutputShapeException, _fake.DataDependentOutputException):
            raise CannotReplayError(f"what {name} allocates depends on values") from None
        except _fake.UnsupportedOperatorException:
            raise CannotReplayError(f"PyTorch has no fake form of {func.name()}") from None
        made = tensors_in(result)
        self._mirror(func, args, kwargs, made, is_known)
        self.operations[name] += 1
        for each in made:
            self._follow(each, scratch.kept_behind(name, args))
        if made and made[0].fake_device.type == "cuda":
            is_backward = torch._C._current_graph_task_id() != -1
            if name in scratch.MATRICES and is_backward not in self.trace.workspaces:
                self.trace.workspaces[is_backward] = self._allocate(0)
            pieces = [(self._allocate(size), curve) for size, curve in scratch.during(name, args)]
            self.trace.curves.update((n, curve) for n, curve in pieces if curve)
            self.trace.passes[-1] += (~n for n, _ in pieces)
        return result

    def _as_fake(self, tensor: Any) -> Any:
        """For a real tensor that the step has found, as in a library's cache."""
        if type(tensor) is _fake.FakeTensor:
            return tensor
        with unfaked():
            spec = Describer().spec(tensor)
        made = self.tensor(spec, tensor.device, is_new=True)
        self.forget(made)
        return made

    def _real(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = _tree.tree_map_only(
            torch.Tensor, lambda t: getattr(t, VALUES), (args, kwargs)
        )
        kwargs |= {
            key: off for key, off in (("device", "cpu"), ("pin_memory", False)) if key in kwargs
        }
        with unfaked():
            return func(*args, **kwargs)

    def _mirror(self, func: Any, args: Any, kwargs: Any, made: list[Any], is_known: bool) -> None:
        """Work out small integer results too, since masks and lengths decide what a step does."""
        values: list[Any] = [None] * len(made)
        if is_known and made and all(map(has_indices, made)) and "empty" not in func.__name__:
            with contextlib.suppress(RuntimeError, IndexError):
                values = tensors_in(self._real(func, args, kwargs))
        for tensor, own in zip(made, values):
            setattr(tensor, VALUES, own)

    def _on_values(self, func: Any, name: str, args: Any, kwargs: Any, is_known: bool) -> Any:
        """The result of an operation that needs values, or else NotImplemented."""
        if name in ("_local_scalar_dense", "equal", "allclose"):
            if is_known:
                return self._real(func, args, kwargs)
            is_number = name == "_local_scalar_dense" and args[0].dtype != torch.bool
            self.assumed.update([] if is_number else [_GUESS])
            return (1.0 if args[0].is_floating_point() else 1) if is_number else False
        if name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1]):
            indices: list[Any] = []
            for each in args[1]:
                is_mask = each is not None and each.dtype == torch.bool
                indices += self._nonzero(each).unbind(1) if is_mask else [each]
            return func(args[0], indices)
        if name == "nonzero":
            return self._nonzero(args[0])
        if name == "masked_select":
            return args[0].new_empty(len(self._nonzero(args[1].expand_as(args[0]))))
        if is_known and name != "index" and torch.Tag.dynamic_output_shape in func.tags:
            device = tensors_in(args)[0].fake_device
            real = self._real(func, args, kwargs)
            return _tree.tree_map_only(torch.Tensor, lambda t: self._as_fake(t).to(device), real)
        return scratch.results(name, args)

    def _nonzero(self, mask: Any) -> Any:
        count, values = mask.numel(), getattr(mask, VALUES, None)
        if values is None:
            self.assumed.add(_GUESS)
        else:
            with unfaked():
                count = int(values.count_nonzero())
        return mask.new_empty((count, mask.dim()), dtype=torch.int64)


class Reads(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Values that leave for Python. Its presence also turns off opaque fast paths."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        first: Any = args[0] if args else None
        if name in _READS and type(first) is _fake.FakeTensor:
            if (values := getattr(first, VALUES, None)) is not None and name != "data_ptr":
                with unfaked():
                    return func(values, *args[1:], **(kwargs or {}))
            if name in ("item", "__format__", "__repr__"):
                # A float serves for a log, and raises if it is used as a size.
                is_flag = first.dtype == torch.bool
                return (bool(first) if is_flag else 1.0) if name == "item" else "1"
            if name in _EXPORTS and not _is_in_a_model():  # as for a metric, or for the results
                with unfaked():
                    zeros = torch.zeros((), dtype=first.dtype, device="cpu").expand(first.shape)
                    return func(zeros, *args[1:], **(kwargs or {}))
            raise CannotReplayError(_READS[name])
        return func(*args, **(kwargs or {}))


def _is_in_a_model() -> bool:
    return any(frame.f_code.co_name == "_call_impl" for frame, _ in traceback.walk_stack(None))


_EXPORTS = ("numpy", "tolist", "__array__")
_READS = dict.fromkeys(("item", "__format__", "__repr__"), "")
_READS |= dict.fromkeys(("__int__", "__index__"), "it reads an integer from a computed tensor")
_READS |= dict.fromkeys(_EXPORTS, "its model reads a computed tensor's values")
_READS |= {"data_ptr": "it calls a custom kernel"}
