"""The one request that starts the agent in a kernel and applies the server's defaults.

It is a silent request on the shell channel. The control channel or a subshell would reach a
busy kernel too, but then the server takes that kernel for idle, and may cull it.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import queue
from pathlib import Path
from typing import Any, NamedTuple

import zmq.asyncio
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_core.utils import ensure_async

from .. import kernel
from ..kernel.folder import runtime_folder

# A kernel serves its clients in the order in which they connect, and the others try every 100 ms.
_RECONNECT_MILLISECONDS = 5

_CODE = """
import importlib, importlib.util, sys
try:
    session = importlib.import_module("jupyter_gpumem.kernel.session")
except ImportError:
    spec = importlib.util.spec_from_file_location("_jupyter_gpumem_kernel", source)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    session = importlib.import_module(spec.name + ".session")
address = session.attach(*arguments)
"""


class Defaults(NamedTuple):
    limit: str | None
    growth: bool | None


def local_pid(manager: Any) -> int | None:
    """A provisioner for another machine has no process here, whatever pid it may know."""
    process = getattr(getattr(manager, "provisioner", None), "process", None)
    pid = getattr(process, "pid", None)
    return pid if isinstance(pid, int) else None


@functools.cache
def _context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.setsockopt(zmq.RECONNECT_IVL, _RECONNECT_MILLISECONDS)
    return context


async def start_agent(manager: Any, pid: int, defaults: Defaults) -> Path | None:
    """Return the agent's address, if it has one. ProcessLookupError if the kernel ends first."""
    try:
        folder = str(runtime_folder())
    except OSError:  # the defaults need no folder
        folder = None
    names = {"source": kernel.__file__, "arguments": (folder, *defaults)}
    expression = f"(lambda d: (exec({_CODE!r}, d), d['address'])[1])({names!r})"
    session = manager.session.clone()
    session.session = session.msg_id  # its own identity: a shared one takes another's replies
    client = AsyncKernelClient(session=session, context=_context())
    client.load_connection_info(manager.get_connection_info())
    try:
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        content = {"status": "aborted"}
        while content["status"] == "aborted":  # it stood in line behind a cell that failed
            client.execute(
                "",
                silent=True,
                store_history=False,
                stop_on_error=False,
                user_expressions={"agent": expression},
            )
            content = await _reply(client, manager, pid)
    finally:
        client.shell_channel.stop()
    return _value(content)


async def _reply(client: AsyncKernelClient, manager: Any, pid: int) -> dict[str, Any]:
    while local_pid(manager) == pid and await ensure_async(manager.is_alive()):
        with contextlib.suppress(queue.Empty):
            return dict((await client.get_shell_msg(timeout=0.25))["content"])
    raise ProcessLookupError


def _value(content: dict[str, Any]) -> Path | None:
    result = content.get("user_expressions", {}).get("agent")
    if result is None:
        raise RuntimeError("this kernel does not evaluate expressions")
    if result["status"] != "ok":
        raise RuntimeError(f"{result['ename']}: {result['evalue']}")
    address = ast.literal_eval(result["data"]["text/plain"])
    return Path(address) if address else None
