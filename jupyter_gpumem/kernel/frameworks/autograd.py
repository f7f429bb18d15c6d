"""What a PyTorch tensor's autograd graph keeps alive, which the garbage collector cannot see."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from .. import faults, introspect


def kept_by(tensor: object, visited: dict[int, object]) -> Iterator[object]:
    """The graph's parameters and saved tensors, and each node so that a caller can pause.

    `visited` keeps the nodes, whose Python objects are made on demand and would share ids.
    """
    native = sys.modules["torch"]._C
    try:
        with native.DisableTorchFunction():
            nodes = [introspect.read(native._TensorBase, "grad_fn", tensor)]
    except RuntimeError:  # a view whose base has changed under it
        return
    while nodes:
        node = nodes.pop()
        if node is None or id(node) in visited:
            continue
        visited[id(node)] = node
        yield node
        # The node of a user's own Function is an instance of a Python class.
        cls: Any = type(node)
        if introspect.is_subclass(cls, (native._FunctionBase,)):
            cls = native._FunctionBase
        for name, descriptor in _descriptors(cls):
            try:
                value = descriptor.__get__(node)
                if name == "next_functions":
                    nodes += [edge[0] for edge in value]
                elif name == "variable":
                    yield value
                else:  # `data` is the tensor as it was packed: reading it calls no unpack hook
                    yield from [each.data for each in (value if type(value) is tuple else [value])]
            except RuntimeError:  # freed by backward()
                continue
            except Exception as error:
                faults.record("reading a PyTorch graph", error)


@functools.cache
def _descriptors(native_class: type) -> list[tuple[str, Any]]:
    return [
        (name, descriptor)
        for name, descriptor in vars(native_class).items()
        if name in ("next_functions", "variable") or name.startswith("_raw_saved_")
    ]
