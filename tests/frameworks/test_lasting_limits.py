"""Limits that last: from the panel through restarts, and from the user's own configuration."""

import os
import signal
from pathlib import Path

import pytest

from tests.frameworks.limiting import FRACTION, FRAMEWORKS, Notebook
from tests.support import ROOT, wait_for
from tests.support.server import add_kernelspec

pytestmark = pytest.mark.frameworks
JAX = f"{FRAMEWORKS['jax'].imports}\nsize = 1024\ntiny = {FRAMEWORKS['jax'].take}"


@pytest.fixture
def server(gpu, start_server, python_with):
    add_kernelspec(gpu, "jax", python_with("jax"))
    return start_server(gpu, env=gpu.env(empty_math=True))


def after(server, kernel):
    """A client of the same kernel's next process."""
    wait_for(lambda: (server.holder("a.ipynb") or {}).get("pids") not in (None, [], [kernel.pid]))
    return server.connect(kernel.id)


def assert_capped(gpu, kernel):
    book = Notebook(gpu, kernel, "jax")
    book.start()
    assert book.held() < 0.1 * book.total
    book.assert_capped(FRACTION)


def test_a_panel_limit_holds_after_a_restart_and_a_crash_until_it_is_off(gpu, server):
    kernel = server.open("a.ipynb", "jax")
    kernel.run(JAX)
    assert server.act(server.holder("a.ipynb"), "limit", {"limit": FRACTION}).json()[
        "needs_restart"
    ]

    server.api("POST", f"api/kernels/{kernel.id}/restart")
    assert_capped(gpu, kernel := after(server, kernel))
    os.kill(kernel.pid, signal.SIGKILL)
    assert_capped(gpu, kernel := after(server, kernel))

    kernel.run("%gpumem limit off")
    server.api("POST", f"api/kernels/{kernel.id}/restart")
    kernel = after(server, kernel)
    kernel.run(JAX)
    assert gpu.held(kernel.pid) > 0.7 * gpu.gpus()[0]["usable"]


def test_the_documented_configuration_caps_each_kernel(gpu, start_kernel, python_with):
    page = (ROOT / "docs" / "sharing.md").read_text()
    (block,) = (each for each in page.split("```") if "exec_lines" in each)
    profile = Path(gpu.env()["IPYTHONDIR"], "profile_default")
    profile.mkdir(parents=True)
    code = block.removeprefix("python").replace("0.5", str(FRACTION))
    (profile / "ipython_config.py").write_text(code)
    assert_capped(gpu, start_kernel(gpu, python_with("jax"), env=gpu.env(empty_math=True)))
