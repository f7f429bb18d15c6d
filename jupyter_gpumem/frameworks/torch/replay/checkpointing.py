"""Gradient checkpointing, by the switch that transformers' models have."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ....core import introspect
from .specs import torch


def choose(modules: Iterable[Any]) -> Any:
    """The first that has the switch, or None. One in training mode comes before a teacher."""
    able = (m for m in modules if getattr(type(m), "supports_gradient_checkpointing", 0) is True)
    return min(able, key=lambda each: not each.training, default=None)


def enable(model: Any) -> None:
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})


def line(model: Any, variables: Mapping[str, Any]) -> str:
    """It names the model by its shortest path. One that no variable holds is called `model`."""
    path = min(_paths(model, variables), key=lambda each: each.count("."), default="model")
    return re.sub(r"\.(\d+)", r"[\1]", path) + ".gradient_checkpointing_enable()"


def _paths(model: Any, variables: Mapping[str, Any]) -> Iterator[str]:
    for name, value in variables.items():
        if not name.startswith("_") and introspect.is_subclass(type(value), (torch.nn.Module,)):
            yield from (path for path, each in value.named_modules(prefix=name) if each is model)
