"""Giving a kernel's agent a command. `kernel.agent` describes the exchange."""

from __future__ import annotations

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from ..actions.answers import from_agent
from ..kernel.protocol import PROTOCOL, Gpu

_LONGEST_LINE = 1 << 24
_RETRY_SECONDS = 0.25

ENDED = {"status": "refused", "message": "The kernel ended before it could do this."}


async def command(
    address: str,
    request: dict[str, object],
    look: Callable[[], Awaitable[list[Gpu]]],
    on_news: Callable[[str], None],
) -> dict[str, Any]:
    """Wait for the outcome, however long the cell takes. News is `queued` or `running`."""
    try:
        reader, writer = await _connect(address)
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
    except (ValueError, KeyError, TypeError) as error:
        return {"status": "refused", "message": f"The kernel's answer is not readable: {error!r}"}
    return ENDED


async def _connect(address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Polls fill the backlog of an agent behind a long C call. asyncio takes that for success."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        while True:
            try:
                connection.connect(address)
                return await asyncio.open_unix_connection(sock=connection, limit=_LONGEST_LINE)
            except BlockingIOError:
                await asyncio.sleep(_RETRY_SECONDS)
    except BaseException:
        connection.close()
        raise
