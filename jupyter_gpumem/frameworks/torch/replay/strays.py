"""Taking fake tensors out of the libraries' caches, where a later real step would find them."""

from __future__ import annotations

import functools
import gc
import weakref
from typing import Any

from .specs import torch

_CACHED = type(functools.lru_cache(len))
_storages: list[weakref.ref[Any]] = []


def follow(storages: list[weakref.ref[Any]]) -> None:
    _storages.extend(each for each in storages if each() is not None)


def sweep() -> None:
    """The copies have gone by now, so whatever still holds a fake tensor is not ours."""
    if any(each() is not None for each in _storages):
        gc.collect()
    alive = {each()._cdata for each in _storages if each() is not None}  # type: ignore[union-attr]
    _storages.clear()
    if not alive:
        return
    fake = torch._subclasses.FakeTensor
    found = [o for o in gc.get_objects() if type(o) is fake and o.untyped_storage()._cdata in alive]
    for _ in range(3):  # through the tuples that they may be in
        ids, holders = set(map(id, found)), gc.get_referrers(*found)
        holders = [each for each in holders if each is not found]
        for holder in holders:
            if type(holder) is _CACHED:
                holder.cache_clear()
            elif isinstance(holder, dict):
                for key in [key for key, value in holder.items() if id(value) in ids]:
                    del holder[key]
            elif type(holder) is list:
                holder[:] = [each for each in holder if id(each) not in ids]
        found = [each for each in holders if type(each) is tuple]
