"""What the user's variables call a model, for the lines that an answer gives."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ....core import introspect
from .specs import torch


def is_a(value: object, package: str, name: str) -> bool:
    """Without importing the package."""
    bases = introspect.ancestors(type(value))
    return any(b.__name__ == name and package in introspect.package(b) for b in bases)


def path_to(model: Any, variables: Mapping[str, Any]) -> str:
    """The shortest, or an empty one."""
    path = min(_paths(model, variables), key=lambda each: each.count("."), default="")
    return re.sub(r"\.(\d+)", r"[\1]", path)


def _paths(model: Any, variables: Mapping[str, Any]) -> Iterator[str]:
    for name, value in variables.items():
        if is_a(value, "transformers", "Trainer"):
            name, value = f"{name}.model", vars(value).get("model")
        if not name.startswith("_") and introspect.is_subclass(type(value), (torch.nn.Module,)):
            yield from (path for path, each in value.named_modules(prefix=name) if each is model)
