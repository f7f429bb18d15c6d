"""The server's account of its kernels, at moments that a real server passes too fast to test."""

import asyncio
import logging
from types import SimpleNamespace

from jupyter_server.services.kernels.kernelmanager import ServerKernelManager

from jupyter_gpumem.server.attach import Attachment
from jupyter_gpumem.server.kernels import ManagedKernels


def test_a_kernel_with_no_activity_yet_is_listed_as_starting(monkeypatch, tmp_path):
    monkeypatch.setenv("JUPYTER_GPUMEM_RUNTIME_DIR", str(tmp_path / "run"))
    managers = {"new": ServerKernelManager()}
    server = SimpleNamespace(
        kernel_manager=SimpleNamespace(list_kernel_ids=managers.keys, get_kernel=managers.get),
        session_manager=SimpleNamespace(list_sessions=list),
    )
    attacher = SimpleNamespace(of=lambda _: Attachment(pid=None, launches=1))
    kernels = ManagedKernels(server, attacher, SimpleNamespace(), logging.getLogger(), None)

    [kernel] = asyncio.run(kernels.refresh())

    assert (kernel.state, kernel.last_activity) == ("starting", None)
