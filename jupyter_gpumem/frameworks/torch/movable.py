"""Which of PyTorch's storages can change their address, and what forbids parking altogether.

Whoever holds a tensor is safe, since PyTorch looks its address up at each use. The danger is a
raw pointer, so anything that may be behind one stays where it is.
"""

from __future__ import annotations

import bisect
import collections
import gc
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...core import introspect
from . import autograd
from .tensors import has_memory, is_leaf_reader, plain_parts

EXPORTED = "exported by DLPack, or held by compiled code"
ALIASED = "also reached through DLPack or __cuda_array_interface__"
SHARED = "shared with another process, or copy-on-write"
POOLED = "in a MemPool"
# Their arrays can be on the CPU, so their adapters say whether they use the GPU.
_ASKED_ELSEWHERE = ("__main__", "jax", "jaxlib", "paddle")


class Movable(NamedTuple):
    storage: Any
    ordinal: int
    stream: int
    bytes: int
    address: int = 0


def find(torch: Any, segments: list[dict[str, Any]]) -> tuple[list[Movable], dict[str, int]]:
    """The storages that can move, and the bytes of the others by reason."""
    native, skipped = torch._C, collections.Counter[str]()
    storages, exported = _storages(torch, _objects(torch))
    segments = sorted(segments, key=lambda each: each["address"])
    starts = [each["address"] for each in segments]
    owned, borrowed = [], []
    for identity, storage in storages.items():
        size = storage.nbytes()
        if not size or native._storage_throw_on_immutable_data_ptr(identity):
            continue
        if not storage.resizable():
            borrowed += _range(storage)
        elif not native._has_Standard_Deleter(identity):  # data_ptr() would make a lazy copy
            skipped[SHARED] += size
        else:
            owned.append((storage.data_ptr(), size, identity))
    owned.sort()
    aliased = _overlapping(owned, borrowed)
    movable = []
    for address, size, identity in owned:
        segment = segments[bisect.bisect(starts, address) - 1]
        if identity in aliased:
            skipped[ALIASED] += size
        elif identity in exported:
            skipped[EXPORTED] += size
        elif tuple(segment["segment_pool_id"]) != (0, 0):
            skipped[POOLED] += size
        else:
            movable.append(
                Movable(storages[identity], segment["device"], segment["stream"], size, address)
            )
    return movable, dict(skipped)


def _range(storage: Any) -> list[tuple[int, int]]:
    try:
        return [(storage.data_ptr(), storage.data_ptr() + storage.nbytes())]
    except RuntimeError:  # a wrapper subclass has no memory of its own
        return []


def _overlapping(owned: list[tuple[int, int, int]], ranges: list[tuple[int, int]]) -> set[int]:
    starts, ends = [each[0] for each in owned], [each[0] + each[1] for each in owned]
    return {
        identity
        for start, end in ranges
        for *_, identity in owned[bisect.bisect(ends, start) : bisect.bisect_left(starts, end)]
    }


def _objects(torch: Any) -> list[Any]:
    """Every tensor and storage that has a Python object."""
    everything = gc.get_objects()
    classes = list(map(type, everything))
    identities = list(map(id, classes))
    wanted = set()
    for identity, cls in dict(zip(identities, classes)).items():
        if introspect.is_subclass(cls, (torch.Tensor, torch.UntypedStorage)):
            wanted.add(identity)
        elif introspect.is_subclass(cls, (torch.cuda.CUDAGraph,)):
            everything.clear()
            raise ValueError(
                "this kernel has a CUDA graph, whose replay would use the old addresses; "
                "delete it, or run torch.compiler.reset() if torch.compile made it"
            )
        elif library := _array_library(cls):
            everything.clear()
            raise ValueError(f"{library} has arrays here, which may point into PyTorch's memory")
    found = list(itertools.compress(everything, map(wanted.__contains__, identities)))
    everything.clear()  # it has this frame's objects, and so could have a cycle
    return found


def _array_library(cls: type) -> str | None:
    members = (introspect.read(type, "__dict__", each) for each in introspect.ancestors(cls))
    if any("__cuda_array_interface__" in each for each in members):
        package = introspect.package(cls)
        return package if package in sys.modules and package not in _ASKED_ELSEWHERE else None
    return None


def _storages(torch: Any, objects: list[Any]) -> tuple[dict[int, Any], set[int]]:
    """The GPU storages by identity, and those of tensors with a reference that nothing explains.

    A DLPack export shows only as such a reference.
    """
    cls, is_leaf = torch.Tensor, is_leaf_reader(torch)
    is_cuda = introspect.descriptor(cls, "is_cuda").__get__
    storage_of, use_count = (
        introspect.descriptor(cls, name) for name in ("untyped_storage", "_use_count")
    )
    bare = [each for each in objects if not introspect.is_subclass(type(each), (cls,))]
    storages = {each._cdata: each for each in bare if each.device.type == "cuda"}
    tensors = {id(each): each for each in objects}
    for each in bare:
        del tensors[id(each)]
    pending, explained = list(tensors.values()), collections.Counter[int]()
    nodes: dict[int, object] = {}
    for tensor in pending:
        for held in _held_by(torch, tensor, nodes, is_leaf=is_leaf(tensor)):
            explained[id(held)] += 1
            if id(held) not in tensors:
                tensors[id(held)] = held
                pending.append(held)
    exported = set()
    for tensor in filter(is_cuda, pending):
        for part in plain_parts(torch, tensor):
            if type(part) is cls or has_memory(torch, part):
                storage = storage_of(part)
                storages[storage._cdata] = storage
                if use_count(part) > 1 + explained.get(id(part), 0):
                    exported.add(storage._cdata)
    return storages, exported


def _held_by(
    torch: Any, tensor: Any, nodes: dict[int, object], *, is_leaf: bool
) -> Iterator[object]:
    """Each reference to another tensor that this one has in C++."""
    native, functorch = torch._C._TensorBase, torch._C._functorch
    if functorch.is_functorch_wrapped_tensor(tensor):
        yield functorch.get_unwrapped(tensor)
        return
    if (base := native._base.__get__(tensor)) is not None:
        yield base
    has_gradient = (is_leaf and base is None) or native.retains_grad.__get__(tensor)
    if has_gradient and (gradient := native.grad.__get__(tensor)) is not None:
        yield gradient
    if not is_leaf:
        kept = autograd.kept_by(tensor, nodes)
        yield from (each for each in kept if introspect.is_subclass(type(each), (torch.Tensor,)))
