"""What the names around a failed line stand for: models, tensors, and the batch size."""

from __future__ import annotations

import ast
import itertools
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ....core import introspect
from ....core.blueprint import attributes, names_in
from ....core.stand_ins import CannotReplayError
from ...capabilities.replaying import IsUsers
from . import slices
from .specs import torch

SIZE = "_gpumem_size"  # in a copy's globals
_PLAINLY_A_SIZE = re.compile(r"(?i)(\w*_)?(batch_?(size|sz)|bsz?)")
_PERHAPS_A_SIZE = re.compile(r"(?i)batch|b")


def _parts(value: Any, is_users: IsUsers, depth: int = 4) -> Iterator[Any]:
    """A value, and what it holds or its code names, a few levels down."""
    yield value
    cls, members = type(value), []
    if cls in (list, tuple):
        members = value[:20]
    elif introspect.is_subclass(cls, (dict,)):
        members = list(dict.values(value))[:20]
    elif cls is types.MethodType:
        members = [value.__func__, value.__self__]
    elif cls is types.FunctionType:
        own = value.__globals__ if is_users(value.__globals__.get("__name__")) else {}
        members = [own[name] for name in names_in(value.__code__) if name in own]
        members += [vars(value).get("__wrapped__")]
        members += [c.cell_contents for c in value.__closure__ or () if c != types.CellType()]
    elif not introspect.is_subclass(cls, (torch.nn.Module, torch.Tensor, type, types.ModuleType)):
        members = list(vars(value).values())[:40] if introspect.is_plain(cls) else []
    for each in members if depth else ():
        yield from _parts(each, is_users, depth - 1)


def is_any(value: object, *classes: type) -> bool:
    return introspect.is_subclass(type(value), classes)


def tensors(value: object) -> list[Any]:
    return [each for each in _parts(value, lambda _: False) if is_any(each, torch.Tensor)]


class Variables:
    """It refers to the user's objects: do not keep it."""

    def __init__(self, values: dict[str, Any], is_users: IsUsers) -> None:
        self.values, self._is_users = values, is_users

    def is_model(self, name: str) -> bool:
        """Or an optimizer, or something that uses one of them."""
        kinds = torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler
        return any(is_any(each, *kinds) for each in _parts(self.values.get(name), self._is_users))

    def named_by(self, names: Iterable[str]) -> set[str]:
        """In the code of the user's functions among them."""
        parts = (p for name in names for p in _parts(self.values.get(name), self._is_users))
        functions = (each for each in parts if type(each) is types.FunctionType)
        return {n for f in functions if self._is_users(f.__module__) for n in names_in(f.__code__)}

    def integers(self, names: Iterable[str]) -> dict[str, int]:
        values = {name: self.values.get(name) for name in sorted(names)}
        return {name: value for name, value in values.items() if type(value) is int and value > 0}

    def _configured(self, names: Iterable[str]) -> dict[str, int]:
        """By their source text, as in `cfg.batch_size` and `self.config['bs']`."""
        found = {}
        places = [(name, self.values.get(name), 0) for name in sorted(names)]
        for path, value, depth in places:
            for suffix, key, member in _members(value):
                if _is_size(key) and type(member) is int and member > 0:
                    found[path + suffix] = member
                elif depth == 0:
                    places.append((path + suffix, member, 1))
        return found

    def batch(self, block: slices.Block, used: set[str], given: list[Any]) -> tuple[str, int, str]:
        """The setting, its value, and the DataLoader that has it. The inputs must bear it out."""
        source = slices.names(block.node.iter, ast.Load) if hasattr(block.node, "iter") else set()
        counters = slices.names(block.node.target, ast.Store) if source else set()
        found = [
            ("batch_size", part.batch_size or 0, name)
            for name in sorted(source)
            for part in _parts(self.values.get(name), self._is_users, 1)
            if is_any(part, torch.utils.data.DataLoader)
        ]
        own, first = self.integers(used - counters), given[0].shape[0] if given else 0
        named = {name: size for name, size in own.items() if _is_size(name)}
        named |= self._configured(used) | self.integers(filter(_is_size, self.values))
        found += ((name, size, "") for name, size in named.items())
        sizes = {size for each in given for size in each.shape}
        # Two views of each sample, or its frames, may lie along the first dimension.
        likely = [each for each in found if each[1] in sizes or (each[1] and not given)]
        likely += (
            (n, size, "")
            for n, size in own.items()
            if _PERHAPS_A_SIZE.fullmatch(n) and size in sizes
        )
        likely += (each for each in found if each[1] > 1 and first % each[1] == 0)
        likely += ((name, size, "") for name, size in own.items() if size == first != 1)
        if not (likely or first):
            raise CannotReplayError("no batch was found among its inputs")
        return likely[0] if likely else ("", first, "")

    def sizes(self, setting: str, batch: int, used: set[str], given: Iterable[str]) -> set[str]:
        """All the variables and paths that have the batch size."""
        names = {setting, *filter(_is_size, self.values), *(given if batch > 1 else ())}
        found: Mapping[str, int] = self.integers(names) | self._configured(used)
        return {name for name, size in found.items() if size == batch}


def _members(value: Any) -> list[tuple[str, object, object]]:
    """Of what may be a configuration: each one's source text, key and value."""
    if type(value) is dict:
        keys = [key for key in itertools.islice(value, 200) if type(key) is str]
        return [(f"[{key!r}]", key, value[key]) for key in keys]
    others = type, types.ModuleType, torch.Tensor, torch.nn.Module, torch.utils.data.DataLoader
    if is_any(value, *others) or introspect.package(type(value)) == "builtins":
        return []
    own = [*introspect.read(type, "__dict__", type(value)).items(), *attributes(value)]
    return [(f".{name}", name, each) for name, each in own[:200] if not name.startswith("_")]


def _is_size(name: object) -> bool:
    return type(name) is str and bool(_PLAINLY_A_SIZE.fullmatch(name))


class LiteralResizer(ast.NodeTransformer):
    """For a batch size that is written as a number: its first use, and the ends of slices."""

    def __init__(self, batch: int) -> None:
        self._batch, self._is_first = batch, True

    def visit_Slice(self, node: ast.Slice) -> ast.AST:
        self._is_first |= isinstance(node.upper, ast.Constant) and node.upper.value == self._batch
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        is_size = self._is_first and type(node.value) is int and node.value == self._batch
        self._is_first &= not is_size
        return ast.Name(SIZE, ast.Load()) if is_size else node
