"""This release beside each earlier one: as the server, as the kernel, and both in one kernel."""

import socket
import subprocess
import sys

import pytest

from scripts.environments import ENVIRONMENTS
from tests.server.helpers import AGENT_ACTIONS, FIRST_ACTIONS, allocation, busy, confirmed
from tests.support import CONTEXT, MIB, ROOT, wait_for
from tests.support.server import add_kernelspec

RELEASES = sorted((ROOT / "tests" / "releases").glob("*.tar.gz"))
HIDDEN = "import sys; sys.modules['jupyter_gpumem'] = None; import ipykernel.kernelapp as k"


@pytest.fixture(params=RELEASES, ids=lambda path: path.name.removesuffix(".tar.gz"))
def earlier(request, machine):
    folder = machine.folder / "earlier"
    folder.mkdir()
    subprocess.run(["tar", "xf", request.param], cwd=folder, check=True)
    return folder


@pytest.fixture(params=["earlier server", "earlier kernel"])
def pair(request, machine, start_server, earlier):
    """A server, and the folder of the other release."""
    own, other = (earlier, ROOT) if request.param == "earlier server" else (ROOT, earlier)
    env = machine.env()
    env["PYTHONPATH"] = f"{own}:{env['PYTHONPATH']}"
    return start_server(machine, "--GpumemApp.default_limit=0.5", env=env), other


def check_the_panel(server, kernel, actions=FIRST_ACTIONS):
    kernel.run(allocation(100))
    holder = server.holder("a.ipynb")
    assert set(holder["actions"]) == actions | {"restart", "stop"}
    assert (holder["bytes"], holder["limit"]) == (100 * MIB + CONTEXT, "50%")
    assert server.act(holder, "why").json()["devices"][0]["bytes"] == holder["bytes"]
    assert server.act(holder, "free", {"all": True}).json()["held"] == holder["bytes"]
    assert server.act(holder, "limit", {"limit": "1TB"}).status_code == 422
    with busy(server, kernel, "a.ipynb"):
        assert server.act(holder, "limit", {"limit": "25%"}).status_code == 202
    wait_for(lambda: server.holder("a.ipynb")["deferred"]["status"] == "done")
    assert "25%" in server.holder("a.ipynb")["deferred"]["message"]


def check_the_magics(server, kernel, folder):
    kernel.run("%load_ext jupyter_gpumem\nimport jupyter_gpumem as gm\nmodel = open(gm.__file__)")
    assert kernel.value("gm.__file__").startswith(str(folder))
    assert "25%" in kernel.run("%gpumem limit").text
    for line in ("", "limit 2GB", "growth off", "use", "why", "free model", "doctor"):
        assert kernel.run(f"%gpumem {line}").text
    assert not kernel.value("'model' in globals()")
    assert "change by the driver +0 B" in kernel.run("%%gpumem\npass").text
    assert "gpumem" not in kernel.run("1 / 0", fails=True).text
    assert server.holder("a.ipynb")["limit"] == "2.0 GiB"


def test_a_kernel_with_another_release_installed(machine, pair):
    server, other = pair
    add_kernelspec(machine, "other", env={"PYTHONPATH": str(other)})
    kernel = server.open("a.ipynb", "other")
    check_the_panel(server, kernel)
    check_the_magics(server, kernel, other)


def test_another_release_is_installed_after_the_server_has_loaded_its_copy(machine, pair):
    server, other = pair
    argv = [sys.executable, "-c", f"{HIDDEN}; k.launch_new_instance()", "-f", "{connection_file}"]
    add_kernelspec(machine, "bare", argv=argv, env={"PYTHONPATH": str(other)})
    kernel = server.open("a.ipynb", "bare")
    check_the_panel(server, kernel, FIRST_ACTIONS if other == ROOT else AGENT_ACTIONS)
    kernel.run("import sys; del sys.modules['jupyter_gpumem']")
    check_the_magics(server, kernel, other)


@pytest.mark.frameworks
def test_the_oldest_jupyter_server_that_is_declared(machine, start_server, python_with):
    [pin] = ENVIRONMENTS["oldest-server"]
    assert f'"{pin.replace("==", ">=")}"' in (ROOT / "pyproject.toml").read_text()
    options = "--ServerApp.jpserver_extensions=jupyter_gpumem=True", "--GpumemApp.default_limit=0.5"
    env = machine.env(PYTHONPATH=str(ROOT))
    with socket.create_server(("127.0.0.1", 0)) as free:  # it cannot pick a port for itself
        port = free.getsockname()[1]
    server = start_server(
        machine, *options, python=python_with("oldest-server"), env=env, port=port
    )
    check_the_panel(server, server.open("a.ipynb"), AGENT_ACTIONS)
    for action in ("restart", "stop"):
        holder = server.holder("a.ipynb")
        assert server.act(holder, action, confirmed(holder)).json()["status"] == "done"
    assert machine.gpus()[0]["used"] == 0
    assert "Traceback" not in server.log()
