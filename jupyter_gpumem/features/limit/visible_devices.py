"""Reading CUDA_VISIBLE_DEVICES as CUDA does."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...core.messages import Gpu, device_key

VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"


class Visible(NamedTuple):
    gpus: list[Gpu]
    problem: str | None = None


def matching(word: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that a number or the start of a UUID can mean."""
    if re.fullmatch("[0-9]+", word):
        return [gpu for gpu in gpus if gpu["index"] == int(word)]
    if word.upper().startswith(("GPU-", "MIG-")):
        return [gpu for gpu in gpus if gpu["uuid"].lower().startswith(word.lower())]
    return []


def matching_unprefixed(word: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Frameworks print a UUID without its prefix. A user may paste that, but CUDA rejects it."""
    return [gpu for gpu in gpus if "-" in word[1:] and device_key(gpu["uuid"]).startswith(word)]


def parse(environment: Mapping[str, str], gpus: Sequence[Gpu]) -> Visible:
    """The GPUs that an environment names, if CUDA numbers them as NVML does."""
    value = environment.get(VISIBLE)
    if value is None:
        return Visible(list(gpus))
    words = [word.strip() for word in value.split(",")]
    if words[0] in ("", "-1"):
        return Visible([], f"{value!r} hides every GPU")
    found: list[Gpu] = []
    for word in words:
        matches = matching(word, gpus)
        if len({gpu["index"] for gpu in matches}) != 1:  # MIG instances share a number
            return Visible(found, f"{word!r} is no GPU here, and ends the list" if gpus else None)
        if matches[0] in found:
            return Visible([], f"{value!r} names a GPU twice, which hides them all")
        found += matches
    return Visible(found)
