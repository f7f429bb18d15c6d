"""The memory behind a PyTorch tensor, read without running a subclass's code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..introspect import descriptor, inherited, is_subclass
from ..protocol import Role
from .base import Block, in_ram

_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


def sparse_parts(tensor_class: type, tensor: object) -> list[object]:
    names = _SPARSE_PARTS.get(str(inherited(tensor_class, "layout", tensor)), ())
    return [inherited(tensor_class, name, tensor)() for name in names]


def block_reader(torch: Any) -> Callable[[object], list[Block]]:
    """Each attribute is looked up once, since there can be 100,000 tensors."""
    tensor_class, parameters, strided = torch.Tensor, (torch.nn.Parameter,), torch.strided
    is_cuda, layout, is_leaf, requires_grad, grad = (
        descriptor(tensor_class, name).__get__
        for name in ("is_cuda", "layout", "is_leaf", "requires_grad", "grad")
    )
    storage_of, ordinal, numel, element_size = (
        descriptor(tensor_class, name)
        for name in ("untyped_storage", "get_device", "numel", "element_size")
    )
    is_guarded = getattr(torch._C, "_storage_throw_on_immutable_data_ptr", lambda _: False)
    block = functools.partial(tuple.__new__, Block)  # Block() would run Python code

    def blocks(tensor: object, role: Role | None = None) -> list[Block]:
        if not is_cuda(tensor):
            return []
        is_plain, has_gradient = type(tensor) is tensor_class, False
        if requires_grad(tensor):
            has_gradient = is_leaf(tensor)
            role = role or (None if has_gradient else "activations")
        if not is_plain and is_subclass(type(tensor), parameters):
            role = "weights"
        if layout(tensor) is not strided:
            parts = sparse_parts(tensor_class, tensor)
            return [found for each in parts for found in blocks(each, role)]
        storage = storage_of(tensor)
        if not is_plain and storage.device.type != "cuda":  # a FakeTensor only pretends
            return []
        gpu, identity = ordinal(tensor), storage._cdata
        is_parked = is_guarded(identity) and not storage.resizable()
        place = (in_ram(gpu), identity) if is_parked else (gpu, storage.data_ptr())
        found = [block((*place, storage.nbytes(), numel(tensor) * element_size(tensor), role))]
        if has_gradient and (gradient := grad(tensor)) is not None:
            found += blocks(gradient, "gradients")
        return found

    return blocks
