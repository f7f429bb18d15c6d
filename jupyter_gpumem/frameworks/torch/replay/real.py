"""Running a step on real tensors, without writing to those that are the user's."""

from __future__ import annotations

import contextlib
import importlib
import weakref
from collections.abc import Iterator
from typing import Any

from ....core.sizes import MIB
from .fakes import tensors_in, unfaked
from .specs import Spec, torch

_dispatch: Any = importlib.import_module("torch.utils._python_dispatch")


class Rehearsal(_dispatch.TorchDispatchMode):  # type: ignore[misc]
    """Large tensors are shared, and writes to them dropped. The rest are copied."""

    def __init__(self) -> None:
        super().__init__()
        self._shared: set[int] = set()
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self:
            yield

    def tensor(self, spec: Spec, device: Any, *, is_new: bool) -> Any:
        storage = None if is_new else self._storages.get(id(spec.storage))
        own = None if is_new or spec.storage.device != device else spec.storage.ref()
        # Batch norm writes its small buffers without declaring it.
        if storage is None and own is not None and own.nbytes() == spec.storage.bytes >= MIB:
            storage = own
            self._shared.add(own._cdata)
        with unfaked(), torch.no_grad():
            if storage is None:
                zeros = torch.zeros(spec.storage.bytes, dtype=torch.uint8, device=device)
                storage = self._storages[id(spec.storage)] = zeros.untyped_storage()
                if own is not None and own.nbytes() == spec.storage.bytes:
                    storage.copy_(own)
            made = torch.empty(0, dtype=spec.dtype, device=device)
            made.set_(storage, spec.offset, spec.shape, spec.stride)
            if spec.values is not None and own is None:
                made.copy_(spec.values)
            return torch.nn.Parameter(made, requires_grad=False) if spec.is_parameter else made

    def forget(self, tensor: Any) -> None:
        pass

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, func._schema
        if schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            given = dict(zip((each.name for each in schema.arguments), args)) | kwargs
            names = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
            written = [given[name] for name in names if name in given]
            if any(t.untyped_storage()._cdata in self._shared for t in tensors_in(written)):
                results = written[: len(schema.returns)]
                return tuple(results) if len(results) > 1 else next(iter(results), None)
        return func(*args, **kwargs)
