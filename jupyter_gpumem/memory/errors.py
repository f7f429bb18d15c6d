"""Recognising an out-of-memory error from any framework."""

from __future__ import annotations

from ..core import faults
from ..core.introspect import error_text
from ..core.messages import Resource
from ..frameworks import libraries
from ..frameworks.base import Framework
from . import retained

_ON_THE_HOST: dict[Resource, str] = {
    "ram": "the machine's RAM ran out, not the GPU's memory. Freeing the GPU will not help.",
    "pinned ram": (
        "RAM could not be pinned, as is common on WSL2; the GPU's memory did not run out. "
        "Copy without pinning, as with `pin_memory=False`."
    ),
}


def find(
    error: BaseException | None, frameworks: list[Framework], resource: Resource = "gpu"
) -> tuple[Framework | None, BaseException] | None:
    """The framework is None for a library that has no adapter."""
    for cause in retained.causes(error):
        for framework in frameworks:
            with faults.contained(f"recognising {framework.title}'s errors"):
                if framework.imported() and framework.exhausted(cause) == resource:
                    return framework, cause
        if resource == "gpu" and libraries.says_gpu_is_full(error_text(cause)):
            return None, cause
    return None


def other_shortage(error: BaseException, frameworks: list[Framework]) -> list[str]:
    """What to say of an error that looks like the GPU's, and is the host's."""
    return [text for kind, text in _ON_THE_HOST.items() if find(error, frameworks, kind)]


def out_of_memory(error: BaseException | None, frameworks: list[Framework]) -> bool:
    """Whether a GPU ran out of memory in this error, or in one that it was raised from."""
    return find(error, frameworks) is not None
