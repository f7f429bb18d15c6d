"""Gradient checkpointing, by the switch that transformers' models have."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def choose(modules: Iterable[Any]) -> Any:
    """The first that has the switch, or None. One in training mode comes before a teacher."""
    able = (m for m in modules if getattr(type(m), "supports_gradient_checkpointing", 0) is True)
    return min(able, key=lambda each: not each.training, default=None)


def enable(model: Any) -> None:
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
