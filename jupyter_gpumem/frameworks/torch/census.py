"""Looking through all of Python's objects for tensors, and for what may keep their addresses."""

from __future__ import annotations

import functools
import gc
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...core import exclusive, introspect

GRAPH = (
    "this kernel has a CUDA graph, whose replay would use the old addresses; "
    "delete it, or run torch.compiler.reset() if torch.compile made it"
)
# Their arrays can be on the CPU, so their adapters say whether they use the GPU.
_ASKED_ELSEWHERE = ("__main__", "jax", "jaxlib", "paddle")
# By module, the classes whose instances are given addresses once and then keep them.
_SESSIONS = {
    "onnxruntime": ("InferenceSession",),
    "tensorrt": ("IExecutionContext",),
    "pycuda": ("Context",),
    "taichi": ("Program",),
    "mlx": ("array",),
}


def tensors_and_storages(torch: Any) -> list[Any]:
    """Every tensor and storage that has a Python object. Raise ValueError for an obstacle."""

    def is_tensor(cls: type) -> bool:
        if introspect.is_subclass(cls, (torch.Tensor, torch.UntypedStorage)):
            return True
        if introspect.is_subclass(cls, (torch.cuda.CUDAGraph,)):
            raise ValueError(GRAPH)
        if library := _array_library(cls):
            raise ValueError(f"{library} has arrays here, which may point into PyTorch's memory")
        return False

    for library in filter(sys.modules.get, _SESSIONS):
        sessions = _instances(functools.partial(_is_session, library), _everything)
        if any(map(_may_use_a_gpu, sessions)):
            raise ValueError(f"{library} has a live session, which may keep tensors' addresses")
    return _instances(is_tensor, _tracked)


def _array_library(cls: type) -> str | None:
    members = (introspect.read(type, "__dict__", each) for each in introspect.ancestors(cls))
    if any("__cuda_array_interface__" in each for each in members):
        package = introspect.package(cls)
        return package if package in sys.modules and package not in _ASKED_ELSEWHERE else None
    return None


def _is_session(library: str, cls: type) -> bool:
    return any(
        introspect.read(type, "__name__", base) in _SESSIONS[library]
        and introspect.package(base).startswith(library)
        for base in introspect.ancestors(cls)
    )


def _may_use_a_gpu(session: object) -> bool:
    """ONNX Runtime's sessions say where they run."""
    members = introspect.attributes(session, introspect.storage(type(session)), sys.maxsize)
    return members.get("_providers") != ["CPUExecutionProvider"]


def has_dlpack_capsule() -> bool:
    """Whether there is one that nothing has consumed yet."""
    return any('"dltensor' in repr(capsule) for capsule in _instances(_is_capsule, _everything))


def _is_capsule(cls: type) -> bool:
    return bool(introspect.read(type, "__name__", cls) == "PyCapsule")


def _instances(
    is_wanted: Callable[[type], bool], objects: Callable[[], Iterator[object]]
) -> list[Any]:
    first, second = itertools.tee(map(type, objects()))
    classes = dict(zip(map(id, first), second))  # hashing a class can run its metaclass's code
    wanted = {identity for identity, cls in classes.items() if is_wanted(cls)}
    if not wanted:
        return []
    items: list[object] = []
    fill, clear = exclusive.calling(items.extend, objects()), exclusive.calling(items.clear)
    chosen = itertools.compress(items, map(wanted.__contains__, map(id, map(type, items))))
    return list(itertools.chain(filter(None, fill), chosen, filter(None, clear)))


def _tracked() -> Iterator[object]:
    """Every object that the collector knows, for one C call to consume.

    A list of them, kept while another thread runs, would break a tuple that it is building.
    """
    return itertools.chain.from_iterable(exclusive.calling(gc.get_objects))


def _everything() -> Iterator[object]:
    """Also instances of compiled classes, which the collector knows only as what others hold."""
    untracked = functools.partial(itertools.filterfalse, gc.is_tracked)
    held, deeper = _referents(_tracked()), _referents(untracked(_referents(_tracked())))
    return itertools.chain(_tracked(), untracked(held), deeper)


def _referents(objects: Iterable[object]) -> Iterator[object]:
    return itertools.chain.from_iterable(map(gc.get_referents, objects))
