"""A kernel's report as the answer to an action, the same over REST and over a comm."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..kernel.protocol import APPLIED, PENDING

AGENT_ACTIONS = ("free", "limit", "why")


def from_agent(result: Mapping[str, Any]) -> dict[str, Any]:
    answer = {"status": "done", "message": "", **result}
    if "summary" in result:
        failed = [each for each in result["states"] if each["state"] not in (APPLIED, PENDING)]
        answer["message"] = result["summary"]
        answer["notes"] = [
            *(f"{each['name']}: {each['state']} ({each['reason']})" for each in result["states"]),
            *result["warnings"],
        ]
        answer["needs_restart"] = bool(failed)
    return answer
