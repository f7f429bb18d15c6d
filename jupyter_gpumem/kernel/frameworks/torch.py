"""PyTorch: a fraction for each GPU, which can change at any time."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import Any

from .. import cuda
from ..reports import Usage
from .base import Block, Framework, inherited

_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


class PyTorch(Framework):
    title = "PyTorch"
    package = "torch"

    def __init__(self) -> None:
        super().__init__()
        self._theirs: dict[int, float] = {}  # by ordinal: the fraction that the user chose
        self._current: dict[int, float] = {}  # and the one that we last left in force
        self._late = False

    def _started(self) -> bool:
        return bool(self.module.cuda.is_initialized())

    def _hook(self) -> None:
        gpu = self.module.cuda
        self._set_fraction = gpu.set_per_process_memory_fraction

        @functools.wraps(self._set_fraction)
        def set_fraction(*args: Any, **kwargs: Any) -> None:
            self._set_fraction(*args, **kwargs)
            self._enforce()

        gpu.set_per_process_memory_fraction = set_fraction
        gpu.memory.set_per_process_memory_fraction = set_fraction
        if hasattr(gpu, "_lazy_call"):
            gpu._lazy_call(self._enforce)
        else:
            self._late = True

    def _apply(self) -> None:
        if self._started():
            self._set_fractions()

    def after_cell(self) -> None:
        if self._late and not self._current:
            self._configure()

    def _pending_reason(self) -> str:
        if self._late:
            return "takes effect only after the cell in which PyTorch starts on the GPU"
        return super()._pending_reason()

    def _enforce(self) -> None:
        try:
            self._set_fractions()
        except Exception as error:  # raised at the start, it would end CUDA for this process
            self._fail(error)

    def _set_fractions(self) -> None:
        """On each GPU, put the stricter of our limit and the user's own fraction in force."""
        gpu, limit = self.module.cuda, self.wanted.limit
        getter = getattr(gpu, "get_per_process_memory_fraction", None)  # not in older releases
        for device in cuda.devices():
            ordinal = device.ordinal
            current = getter(ordinal) if getter else self._current.get(ordinal, 1.0)
            if current != self._current.get(ordinal):
                self._theirs[ordinal] = current
            fraction = min(self._theirs[ordinal], limit.fraction_of(device.total) if limit else 1.0)
            if fraction != current:
                self._set_fraction(float(fraction), ordinal)
            self._current[ordinal] = getter(ordinal) if getter else fraction

    def _cap_ignored(self) -> str | None:
        if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
            return "PYTORCH_NO_CUDA_MEMORY_CACHING chooses an allocator that ignores caps"
        return None

    def _usage(self, device: cuda.Device) -> Usage:
        stats = self.module.cuda.memory_stats_as_nested_dict(device.ordinal)
        allocated = stats["allocated_bytes"]["all"]
        fraction = self._current.get(device.ordinal, 1.0)
        return Usage(
            allocated=allocated["current"],
            cached=stats["reserved_bytes"]["all"]["current"] - allocated["current"],
            peak=allocated["peak"],
            limit=int(fraction * device.total) if fraction < 1 else None,
        )

    def release(self, device: cuda.Device) -> None:
        # Emptying the cache creates a context on the current device, so make that one of ours.
        with self.module.cuda.device(device.ordinal):
            self.module.cuda.empty_cache()

    def array_types(self) -> tuple[type, ...]:
        return (self.module.Tensor,)

    def blocks(self, array: Any) -> Iterable[Block]:
        with getattr(self.module._C, "DisableTorchFunction", contextlib.nullcontext)():
            return list(self._blocks(array))

    def _blocks(self, tensor: Any) -> Iterable[Block]:
        def read(name: str) -> Any:
            return inherited(self.module.Tensor, name, tensor)

        if not read("is_cuda"):
            return
        if parts := _SPARSE_PARTS.get(str(read("layout"))):
            for part in parts:
                yield from self._blocks(read(part)())
            return
        storage, is_leaf = read("untyped_storage")(), read("is_leaf")
        viewed = read("numel")() * read("element_size")()
        yield Block(read("device").index, storage.data_ptr(), storage.nbytes(), viewed, not is_leaf)
        if is_leaf and (gradient := read("grad")) is not None:
            yield from self._blocks(gradient)

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, self.module.cuda.OutOfMemoryError):
            return True
        # What a full GPU gives when not even the context or a library's handle fits.
        signs = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
        return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
