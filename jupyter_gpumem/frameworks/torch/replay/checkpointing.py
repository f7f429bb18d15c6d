"""Gradient checkpointing, by the switch that transformers' models have."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def choose(modules: Iterable[Any]) -> Any:
    """The first that has the switch, or None. One in training mode comes before a teacher."""
    able = (m for m in modules if getattr(type(m), "supports_gradient_checkpointing", 0) is True)
    return min(able, key=lambda each: not each.training, default=None)


def name(owner: Any, suffix: str = "") -> str:
    """Of the setting or the method. Later releases of transformers deprecate the first name."""
    newer = f"activation_checkpointing{suffix}"
    return newer if hasattr(owner, newer) else f"gradient_checkpointing{suffix}"


def enable(model: Any) -> None:
    getattr(model, name(model, "_enable"))({"use_reentrant": False})
