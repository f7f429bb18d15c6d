"""What a blueprint keeps of a tensor: its shape, its place, and its values if they are integers."""

from __future__ import annotations

import contextlib
import math
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from ....core import introspect
from ....core.blueprint import Blueprint, Shared
from ....core.sizes import MIB
from ....core.stand_ins import Absent, CannotReplayError, Silent
from ... import libraries
from ...capabilities.replaying import IsUsers

torch: Any = sys.modules["torch"]
MOST_VALUES = 1 << 22  # in one tensor
# Classes, and an attribute of a function.
_COMPILED = {"OptimizedModule", "RecursiveScriptModule", "ScriptFunction", "get_compiler_config"}
_MOST_COPIED = 64 * MIB  # of values, in one blueprint


class Storage(NamedTuple):
    ref: weakref.ref[Any]
    bytes: int
    device: Any

    def address(self) -> int | None:
        storage = self.ref()
        return storage.data_ptr() if storage is not None and self.device.type == "cuda" else None


class Spec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: Any
    storage: Storage
    requires_grad: bool
    is_parameter: bool
    values: Any  # on the CPU, or None
    grad: Spec | None

    @property
    def is_slice(self) -> bool:
        """Of something much larger, so that it has no memory of its own."""
        return bool(self.storage.bytes > 2 * math.prod(self.shape) * self.dtype.itemsize + 512)


def has_indices(tensor: Any) -> bool:
    is_whole = not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
    return is_whole and tensor.numel() <= MOST_VALUES


class Describer:
    def __init__(self) -> None:
        self._storages: dict[int, Storage] = {}
        self._room = _MOST_COPIED
        self.modules: list[Any] = []
        data = torch.utils.data
        self._data = (data.Dataset, data.DataLoader, data.Sampler)
        self._same: tuple[type, ...] = (
            torch.dtype,
            torch.device,
            torch.Size,
            torch.layout,
            torch.memory_format,
        )
        self._same += (torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch.finfo)
        self._array = getattr(sys.modules.get("numpy"), "ndarray", None)

    def __call__(self, value: Any) -> object:
        cls = type(value)
        if introspect.is_subclass(cls, (torch.Tensor,)):
            return self.spec(value)
        if introspect.is_subclass(cls, self._same):
            return Shared(value)
        if introspect.is_subclass(cls, self._data):
            return Shared(Absent(cls.__name__))
        if cls is torch.Generator:
            return Shared(None)  # which stands for the default one, whose state is put back
        if cls is self._array and value.nbytes > MIB:
            numpy = sys.modules["numpy"]
            return Shared(numpy.broadcast_to(numpy.zeros((), value.dtype), value.shape))
        if introspect.is_subclass(cls, (torch.nn.Module,)):
            self.modules.append(value)
        name = introspect.class_name(value)
        if name in _COMPILED or (cls is types.FunctionType and _COMPILED & vars(value).keys()):
            raise CannotReplayError("it is compiled, and compiled code plans its own memory")
        return Shared(Silent()) if name == "SummaryWriter" else None

    def spec(self, tensor: Any) -> Spec:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if (
            not is_plain
            or tensor.layout != torch.strided
            or tensor.is_quantized
            or tensor.is_nested
        ):
            kind = "sparse or quantized tensor" if is_plain else introspect.class_name(tensor)
            raise CannotReplayError(f"it has a {kind}, whose operations are not modelled")
        own, is_parameter = tensor.untyped_storage(), type(tensor) is torch.nn.Parameter
        storage = Storage(weakref.ref(own), own.nbytes(), tensor.device)
        values = None
        if has_indices(tensor) and not tensor.is_meta and tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            with contextlib.suppress(RuntimeError):  # a strided copy needs room on the GPU
                values = tensor.to("cpu", copy=True)
        return Spec(
            shape=tuple(tensor.shape),
            stride=tensor.stride(),
            offset=tensor.storage_offset(),
            dtype=tensor.dtype,
            storage=self._storages.setdefault(own._cdata, storage),
            requires_grad=tensor.requires_grad and (tensor.is_leaf or tensor.grad_fn is not None),
            is_parameter=is_parameter,
            values=values,
            grad=self.spec(tensor.grad) if is_parameter and tensor.grad is not None else None,
        )


def blueprint(
    value: object, is_users: IsUsers, left_out: Iterable[object] = (), seconds: float = 10
) -> tuple[Blueprint, list[Any]]:
    """With the modules that it describes, the outer ones first."""

    def is_copied(name: object) -> bool:  # a library may be installed from a checkout
        return is_users(name) and str(name).partition(".")[0] not in libraries.PACKAGES

    describer = Describer()
    with torch._C.DisableTorchFunction():
        return Blueprint(value, describer, is_copied, left_out, seconds), describer.modules


def specs_in(plan: Blueprint) -> list[Spec]:
    return [each for each in plan.table if type(each) is Spec]


def is_tokens(spec: Spec) -> bool:
    return len(spec.shape) == 2 and spec.dtype in (torch.int64, torch.int32) and spec.shape[1] > 8


def resized(spec: Spec, old: int, new: int, tokens: int = 0) -> Spec:
    """At another batch size, and with half of its `tokens`. A flattened batch is scaled."""
    shape = list(spec.shape)
    if old in shape:
        shape[shape.index(old)] = new
    elif shape and old > 1 and shape[0] % old == 0:
        shape[0] = shape[0] // old * new
    if tokens:
        shape[1:] = [size // 2 if size == tokens else size for size in shape[1:]]
    values = spec.values if math.prod(shape) <= MOST_VALUES and all(spec.shape) else None
    for dim, (before, after) in enumerate(zip(spec.shape, shape)):
        if values is not None and before != after:
            values = values.index_select(dim, torch.arange(after) % before)
    order = sorted(range(len(shape)), key=lambda dim: (spec.stride[dim], -dim))
    stride, step = [0] * len(shape), 1
    for dim in order:
        stride[dim], step = step, step * max(shape[dim], 1)
    storage = spec.storage._replace(bytes=math.prod(shape) * spec.dtype.itemsize)
    return spec._replace(
        shape=tuple(shape), stride=tuple(stride), offset=0, values=values, storage=storage
    )
