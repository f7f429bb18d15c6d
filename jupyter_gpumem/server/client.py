"""Giving a kernel's agent a command. `kernel.agent` describes the exchange."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from ..kernel.reports import PROTOCOL, Gpu
from ..overview.answers import from_agent

_LONGEST_LINE = 1 << 24


async def command(
    address: str,
    request: dict[str, object],
    look: Callable[[], Awaitable[list[Gpu]]],
    on_news: Callable[[str], None],
) -> dict[str, Any]:
    """Wait for the outcome, however long the cell takes. News is `queued` or `running`."""
    try:
        reader, writer = await asyncio.open_unix_connection(address, limit=_LONGEST_LINE)
        try:
            writer.write(json.dumps({"protocol": PROTOCOL, **request}).encode() + b"\n")
            while line := await reader.readline():
                reply: dict[str, Any] = json.loads(line)
                if "ask" in reply:
                    on_news("running")
                    writer.write(json.dumps(await look()).encode() + b"\n")
                elif reply["status"] == "queued":
                    on_news("queued")
                else:
                    return from_agent(reply["result"]) if reply["status"] == "done" else reply
        finally:
            writer.close()
    except OSError:
        pass
    return {"status": "refused", "message": "The kernel ended before it could do this."}
