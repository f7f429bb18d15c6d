"""The agent's socket in a real kernel: who may reach it, and when its work runs."""

import contextlib
import errno
import json
import os
import socket
import stat

import psutil
import pytest

from jupyter_gpumem import PROTOCOL, __version__
from jupyter_gpumem.core.folder import runtime_folder, socket_path
from tests.support import wait_for

LOAD = "%load_ext jupyter_gpumem"


class Agent:
    def __init__(self, machine, kernel):
        self.machine, self.kernel = machine, kernel
        self.path = socket_path(machine.folder / "run", kernel.pid)

    @contextlib.contextmanager
    def call(self, request):
        """The replies to a request. A question about the GPUs is answered with none."""
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
            connection.settimeout(60)
            connection.connect(str(self.path))
            if isinstance(request, dict):
                request = json.dumps({"protocol": PROTOCOL} | request).encode()
            connection.sendall(request + b"\n")

            def replies():
                for reply in map(json.loads, lines):
                    assert (reply.pop("protocol"), reply.pop("version")) == (PROTOCOL, __version__)
                    if "ask" in reply:
                        connection.sendall(b"[]\n")
                    else:
                        yield reply

            yield replies()

    def ask(self, request):
        with self.call(request) as replies:
            return next(replies)

    def status(self):
        return self.ask({"command": "status"})["result"]

    @contextlib.contextmanager
    def running(self, code="", wait="time.sleep(0.01)"):
        """A cell that runs `code`, and ends when the block does."""
        gate = self.machine.folder / "gate"
        self.kernel.client.execute(
            f"import asyncio, os, time\n{code}\nopen('gate', 'w').close()\n"
            f"while os.path.exists('gate'): {wait}"
        )
        wait_for(gate.exists)
        yield
        gate.unlink()


@pytest.fixture
def agent(machine, start_kernel):
    kernel = start_kernel(machine)
    kernel.run(LOAD)
    return Agent(machine, kernel)


WIDGET_MESSAGE = """
import comm
channel = comm.create_comm()
channel.on_msg(lambda message: None)
"""


def test_work_waits_for_the_end_of_the_cell(agent):
    agent.kernel.run(WIDGET_MESSAGE)
    limit = 0.1
    for code, wait in [
        ("", "time.sleep(0.01)"),
        ("get_ipython().run_cell('pass')", "time.sleep(0.01)"),
        ("asyncio.get_running_loop().call_soon(channel.handle_msg, {})", "await asyncio.sleep(0)"),
    ]:
        before, limit = agent.status()["limit"], limit * 2
        with contextlib.ExitStack() as calls:
            with agent.running(code, wait):
                replies = calls.enter_context(agent.call({"command": "limit", "limit": limit}))
                assert next(replies) == {"status": "queued"}
                assert (agent.status()["busy"], agent.status()["limit"]) == (True, before)
            assert next(replies)["status"] == "done"
        assert (agent.status()["busy"], agent.status()["limit"]) == (False, f"{limit:.0%}")


def test_a_widgets_message_is_not_a_cell(agent):
    kernel = agent.kernel
    kernel.run(f"{WIDGET_MESSAGE}\nchannel.on_msg(lambda message: (open('seen', 'w'), 1 / 0))")
    message = {"comm_id": kernel.value("channel.comm_id"), "data": {}}
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", message))
    wait_for((agent.machine.folder / "seen").exists)
    assert agent.ask({"command": "free"})["status"] == "done"


def test_a_subshells_cell_makes_the_kernel_busy(agent):
    client = agent.kernel.client
    client.control_channel.send(client.session.msg("create_subshell_request", {}))
    subshell = client.get_control_msg(timeout=60)["content"]["subshell_id"]
    code = "import os, time\nwhile not os.path.exists('gate'): time.sleep(0.01)"
    request = client.session.msg("execute_request", {"code": code, "silent": False})
    request["header"]["subshell_id"] = subshell
    client.shell_channel.send(request)
    wait_for(lambda: agent.status()["busy"])
    with agent.call({"command": "free"}) as replies:
        assert next(replies) == {"status": "queued"}
        (agent.machine.folder / "gate").touch()
        assert next(replies)["status"] == "done"


def test_bad_requests_are_refused_and_nothing_shows_in_the_notebook(agent):
    for request in (
        b"not json",
        b"[]",
        b"\xff",
        {"command": "exec"},
        {"command": "status", "protocol": PROTOCOL + 1},
        {"command": "limit", "limit": "plenty"},
    ):
        reply = agent.ask(request)
        assert reply["status"] == "refused"
        assert reply["message"]
    with agent.call({"command": "free"}):  # a caller that leaves
        pass
    agent.kernel.run("model = 1")
    wait_for(lambda: not agent.status()["busy"])
    assert agent.ask({"command": "free", "names": ["model", "typo"]})["status"] == "refused"
    cell = agent.kernel.run("assert model")
    assert (cell.text, cell.count) == ("", 3)


def test_a_forked_worker_does_not_keep_the_socket(agent):
    agent.kernel.run("import os, signal\nif not os.fork(): signal.pause()")
    assert agent.status()["pid"] == agent.kernel.pid
    process = psutil.Process(agent.kernel.pid)
    process.kill()

    def refused():
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            return connection.connect_ex(str(agent.path)) == errno.ECONNREFUSED

    wait_for(refused)


def test_the_socket_is_private_and_goes_with_the_kernel(agent):
    assert stat.S_IMODE(agent.path.parent.stat().st_mode) == 0o700
    agent.kernel.client.shutdown()
    wait_for(lambda: not agent.path.exists())


def test_a_folder_that_others_can_reach_is_not_used(machine, start_kernel, tmp_path):
    (machine.folder / "run").mkdir()
    os.chmod(machine.folder / "run", 0o777)
    text = start_kernel(machine).run(f"{LOAD}\n%gpumem").text
    assert "mode 0700" in text
    assert "this kernel" in text
    assert not list((machine.folder / "run").iterdir())

    (tmp_path / "own").mkdir(mode=0o700)
    (tmp_path / "link").symlink_to(tmp_path / "own")
    with pytest.raises(PermissionError):
        runtime_folder(str(tmp_path / "link"))
