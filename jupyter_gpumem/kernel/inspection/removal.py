"""What `%gpumem free PATH` does to each kind of path.

name, run.buffer, state['x']    deletes it
history[...]                    empties a list, a dictionary, a set or an lru_cache
model[weights], [gradients]     moves them to RAM; drops them
opt[optimizer]                  clears its state
net[hooks]                      drops what its hooks have stored
loss[activations]               detaches its tensors from their autograd graphs
"""

from __future__ import annotations

import collections
import functools
import gc
import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import introspect
from ..frameworks import models
from ..frameworks.base import Framework
from ..shell import Shell
from . import paths, retained
from .hooks import Stores
from .search import searching
from .walk import Root

_SELECTOR = re.compile(r"(.+)\[(\.\.\.|weights|gradients|optimizer|hooks|activations)\]")
_GLOBAL: dict[str, tuple[str, Callable[[], None]]] = {
    "gc[frozen]": ("Undid gc.freeze().", gc.unfreeze),
    models.FORGOTTEN_PATH: (f"Cleared {models.FORGOTTEN_LABEL}.", models.forget_earlier_models),
}


class Removal(NamedTuple):
    path: str
    apply: Callable[[], object]
    note: str = ""  # empty for a deletion
    value: object = None  # whose memory is meant to go


def plan(shell: Shell, frameworks: list[Framework], names: Sequence[str]) -> list[Removal]:
    """Raise ValueError unless every path can be followed. Nothing is changed yet."""
    variables = retained.variables(shell) if names else {}
    found: dict[tuple[int, object], Removal] = {}  # by place, which two paths may share
    for name in names:
        if name in _GLOBAL and name.partition("[")[0] in sys.modules:
            found[0, name] = Removal(name, _GLOBAL[name][1], _GLOBAL[name][0])
            continue
        match = None if name in variables else _SELECTOR.fullmatch(name)
        path, selector = match.groups() if match else (name, "")
        place = paths.resolve(path, variables)
        if place is None:
            raise ValueError(retained.no_such_path(name, variables))
        if selector == "..." and not paths.is_one_of(
            place.value, (*paths.CONTAINERS, paths.LRU_CACHE)
        ):
            selector = ""  # a tuple is labelled so too, and can only go as a whole
        if selector:
            found[id(place.value), selector] = _selected(
                shell, frameworks, path, place.value, selector
            )
        elif place.owner is None:
            delete = functools.partial(retained.forget_variable, shell, path)
            found[0, path] = Removal(path, delete, value=place.value)
        elif type(place.owner) is tuple:
            raise ValueError(f"{path} is in a tuple, which can only be deleted as a whole")
        else:
            found[id(place.owner), place.key] = Removal(path, place.remove, value=place.value)
    # Emptying comes last, and a list's later items go before its earlier ones.
    order = sorted(
        found, key=lambda key: (bool(found[key].note), -key[1] if isinstance(key[1], int) else 0)
    )
    return [found[key] for key in order]


def _selected(
    shell: Shell, frameworks: list[Framework], path: str, value: object, selector: str
) -> Removal:
    if selector == "...":
        clear = getattr(value, "cache_clear" if type(value) is paths.LRU_CACHE else "clear")
        return Removal(path, clear, f"Emptied {path}.", value)
    if selector == "activations":
        return Removal(path, lambda: _detach(shell, frameworks, value), f"Detached {path}.")
    model = (
        models.describe(value) if introspect.is_subclass(type(value), models.classes()) else None
    )
    if model and selector == "hooks":
        return Removal(path, Stores(model.hooks).clear, f"Dropped what the hooks of {path} stored.")
    for role in model.calls if model else ():
        if model and role == selector and (role == "optimizer") == (model.role == "optimizer"):
            note = f"Ran {path}.{model.calls[role][0]}."
            return Removal(path, functools.partial(models.release, value, role), note)
    raise ValueError(f"{path} has no {selector} that can be released by themselves")


def _detach(shell: Shell, frameworks: list[Framework], value: object) -> None:
    root = Root("variable", "", None)
    with searching(shell, frameworks) as search:
        collections.deque(search.walker.walk(root, [value]), maxlen=0)
        for framework, array in root.graphs:
            if framework.can_detach(array):
                framework.detach(array)
