"""The environment that carries a limit to each Python process started from here."""

from __future__ import annotations

import os
from pathlib import Path

from ..environment import assign
from ..frameworks import PACKAGES
from ..sizes import Limit

LIMIT = "JUPYTER_GPUMEM_CHILD_LIMIT"
_PACKAGES = "JUPYTER_GPUMEM_CHILD_PACKAGES"
_SITE = str(Path(__file__).with_name("child_site"))


def export(limit: Limit | None) -> None:
    """With None, undo it. Whatever else is in PYTHONPATH stays."""
    entries = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    if limit or _SITE in entries:
        entries = [_SITE] * bool(limit) + [each for each in entries if each != _SITE]
        assign("PYTHONPATH", os.pathsep.join(entries) or None)
    assign(LIMIT, str(limit) if limit else None)
    assign(_PACKAGES, " ".join(PACKAGES) if limit else None)


def is_exported() -> bool:
    return os.environ.get("PYTHONPATH", "").startswith(_SITE)
