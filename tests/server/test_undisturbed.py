"""Attaching and polling cost a kernel and its server nothing, and the agent stays reachable."""

import concurrent.futures
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.server.helpers import allocation, browser_connection, busy, configure
from tests.support import wait_for
from tests.support.machine import GPUSIM
from tests.support.server import add_kernelspec

LIMIT = "import jupyter_gpumem as gm; print(gm.limit().summary)"


def test_a_start_is_answered_at_once_and_a_second_tab_shares_the_kernel(machine, start_server):
    gate = machine.folder / "gate"
    script = f'until [ -e {gate} ]; do sleep 0.05; done; exec "$0" -m ipykernel_launcher -f "$1"'
    add_kernelspec(machine, "slow", argv=["sh", "-c", script, sys.executable, "{connection_file}"])
    server = start_server(machine, "--GpumemApp.default_limit=0.25")
    first, second = (server.start_session("a.ipynb", "slow")["kernel"]["id"] for _ in range(2))
    [holder] = server.api("GET", "gpumem/snapshot")["holders"]
    assert (first, holder["state"]) == (second, "starting")
    with concurrent.futures.ThreadPoolExecutor() as tab:
        click = tab.submit(server.act, holder, "free")
        gate.touch()
        with browser_connection(server, first) as run:
            assert "(25%)" in run(LIMIT)
    assert click.result().status_code in (200, 202)


def test_the_default_limit_is_ahead_of_a_cell_that_is_sent_at_once(machine, start_server):
    server = start_server(machine, "--GpumemApp.default_limit=0.25")

    def first_cell(number):
        kernel_id = server.start_session(f"{number}.ipynb")["kernel"]["id"]
        with browser_connection(server, kernel_id) as run:
            return run(LIMIT)

    with concurrent.futures.ThreadPoolExecutor() as tabs:
        assert all("(25%)" in text for text in tabs.map(first_cell, range(4)))


@pytest.mark.parametrize(
    ("prelude", "reason"),
    [
        ("sys.version_info = (3, 8, 18)", "it needs Python 3.9 or later, and this is 3.8"),
        (
            # As IPython 8.12 does with a chained error.
            "sys.modules['jupyter_gpumem'] = sys.modules['_jupyter_gpumem_kernel.session'] = None; "
            "k.ZMQInteractiveShell._user_obj_error = None",
            "import of _jupyter_gpumem_kernel.session halted",
        ),
    ],
)
def test_a_kernel_that_the_agent_cannot_run_in_says_why(machine, server, prelude, reason):
    code = f"import sys, ipykernel.kernelapp as k; {prelude}; k.launch_new_instance()"
    add_kernelspec(machine, "odd", argv=[sys.executable, "-c", code, "-f", "{connection_file}"])
    kernel = server.open("a.ipynb", "odd")
    assert reason in server.holder("a.ipynb")["unavailable"]["free"]
    assert kernel.run("1").count == 1


def test_the_device_nodes_are_let_go_while_nobody_looks(machine, start_server):
    configure(machine, "from jupyter_gpumem.monitor import sampler; sampler.IDLE_SECONDS = 2")
    server = start_server(machine)

    def nodes():
        links = map(os.path.realpath, Path(f"/proc/{server.process.pid}/fd").iterdir())
        return [link for link in links if "/dev/nvidia" in link]

    for _ in range(2):
        wait_for(lambda: server.snapshot()["devices"][0]["total"] and nodes())
        wait_for(lambda: not nodes())


def test_free_and_limit_come_back_after_the_runtime_folder_is_cleaned(machine, server):
    server.start_session("a.ipynb")
    holder = server.holder("a.ipynb")
    assert server.act(holder, "limit", {"limit": "50%"}).ok
    folder = Path(machine.env()["JUPYTER_GPUMEM_RUNTIME_DIR"])
    shutil.rmtree(folder, ignore_errors=True)

    def recovered():
        now = server.holder("a.ipynb")
        assert now["limit"] == "50%"
        return "free" in now["actions"] and list(folder.glob("server-*.json"))

    wait_for(recovered)
    assert server.act(holder, "free").status_code == 200


def test_a_second_click_gets_the_outcome_of_the_first(server):
    kernel = server.open("a.ipynb")
    kernel.run(allocation(100))
    kernel.run("""
import gc, os, time
class Garbage:
    def __del__(self):
        open("collecting", "w").close()
        while not os.path.exists("gate"): time.sleep(0.01)
        cuda.cuMemFree_v2(address)
gc.disable(); loop = Garbage(); loop.me = loop; del loop""")
    holder = server.holder("a.ipynb")
    with concurrent.futures.ThreadPoolExecutor() as clicks:
        first = clicks.submit(server.act, holder, "free")
        wait_for((server.root / "collecting").exists)
        taken = server.api("GET", "gpumem/snapshot")["time"]
        second = clicks.submit(server.act, holder, "free")
        wait_for(lambda: server.api("GET", "gpumem/snapshot")["time"] > taken + 1)
        (server.root / "gate").touch()
    assert [click.result().json()["freed"] for click in (first, second)] == [100 << 20] * 2


@pytest.mark.frameworks
@pytest.mark.parametrize("kind", ["qt", "xeus"])
def test_free_in_a_kernel_whose_event_loop_does_not_run(machine, server, python_with, kind):
    module = "xpython_launcher" if kind == "xeus" else "ipykernel_launcher"
    argv = [python_with(kind), "-m", module, "-f", "{connection_file}"]
    add_kernelspec(machine, kind, argv=argv, env={"QT_QPA_PLATFORM": "offscreen"})
    kernel = server.open("a.ipynb", kind)
    count = kernel.run("%gui qt" if kind == "qt" else "pass").count
    wait_for(lambda: server.holder("a.ipynb")["state"] == "idle")
    for action in ("free", "why", "free"):
        assert server.act(server.holder("a.ipynb"), action).status_code == 200
    with busy(server, kernel, "a.ipynb"):
        assert server.act(server.holder("a.ipynb"), "free").status_code == 202
    wait_for(lambda: server.holder("a.ipynb")["deferred"]["status"] == "done")
    assert kernel.run("pass").count == count + 2


def debug(kernel, command, **arguments):
    client = kernel.client
    request = {"type": "request", "seq": 1, "command": command, "arguments": arguments}
    client.control_channel.send(client.session.msg("debug_request", request))
    reply = client.get_control_msg(timeout=60)["content"]
    assert reply.get("success", True), reply
    return reply.get("body")


def test_a_debugger_that_pauses_on_raised_exceptions_does_not_see_us(machine, server):
    run = [*GPUSIM, "run", "--no-preload", sys.executable, "-Xfrozen_modules=off"]
    add_kernelspec(
        machine, "plain", argv=[*run, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    )
    kernel = server.open("a.ipynb", "plain")
    kernel.run("%load_ext jupyter_gpumem\n%gpumem limit 0.5\nimport ctypes, time\n%gpumem watch")
    assert "libcuda" not in Path(f"/proc/{kernel.pid}/maps").read_text()
    debug(kernel, "initialize", clientID="test", adapterID="python", pathFormat="path")
    debug(kernel, "attach")
    debug(kernel, "setExceptionBreakpoints", filters=["raised"])
    debug(kernel, "configurationDone")

    ticks = server.root / "ticks"
    kernel.client.execute(
        "while True: open('ticks', 'a', buffering=1).write('\\n'); time.sleep(0.01)"
    )
    wait_for(ticks.exists)
    for _ in range(3):
        assert server.holder("a.ipynb")["limit"] == "50%"
        seen = ticks.stat().st_size
        wait_for(lambda: ticks.stat().st_size > seen + 50)  # noqa: B023 (called at once)
    assert not [each for each in debug(kernel, "threads")["threads"] if "gpumem" in each["name"]]
    assert not debug(kernel, "debugInfo")["stoppedThreads"]
