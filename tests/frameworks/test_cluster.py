"""`--on client`, with a real Dask scheduler, and workers on simulated machines of their own."""

import signal
import subprocess

import pytest

from tests.support import CONTEXT, GIB, MIB, ROOT, wait_for

pytestmark = pytest.mark.frameworks
LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--scheduler-file"]
TASKS = """
%load_ext jupyter_gpumem
import distributed, jupyter_gpumem as gm
client = distributed.Client(scheduler_file="scheduler.json")
def take(mib, keep=True):
    import torch
    try:
        block = torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return False
    if keep:
        vars(torch).setdefault("kept", []).append(block)
    return True
def on(worker, *arguments):
    return client.submit(take, *arguments, workers=[worker], pure=False).result()
"""


class Cluster:
    def __init__(self, machine, python, start_kernel):
        self.dask = [python, "-m", "dask"]
        self.options = [*LOCAL, str(machine.folder / "scheduler.json")]
        self.options += ["--dashboard-address", "127.0.0.1:0"]
        self.workers = 0
        command = [*self.dask, "scheduler", "--port", "0", *self.options]
        machine.spawn(command, stderr=subprocess.DEVNULL)
        self.kernel = start_kernel(machine, python)
        self.kernel.run(TASKS)

    def join(self, name, machine, *, package=True):
        command = [*self.dask, "worker", "--no-nanny", "--nthreads", "1", "--name", name]
        env = machine.env(PYTHONPATH=str(ROOT) if package else "")
        worker = machine.spawn([*command, *self.options], env=env, stderr=subprocess.DEVNULL)
        self.workers += 1
        self.kernel.run(f"client.wait_for_workers({self.workers}, timeout=90)")
        return worker


@pytest.fixture
def cluster(machine, python_with, start_kernel):
    return Cluster(machine, python_with("torch"), start_kernel)


def test_show_free_and_limit(cluster, make_machine):
    east, west, kernel = make_machine(), make_machine(mib=16384), cluster.kernel
    first, second = cluster.join("east", east), cluster.join("west", west)
    west.hold(724)
    kernel.run("assert on('east', 1024) and on('west', 2048) and on('west', 512, False)")

    rows = [line.split() for line in kernel.run("%gpumem --on client").text.splitlines()]
    assert [row[:4] for row in rows if row[:1] == ["worker"]] == [
        ["worker", "east", "1.3", "GiB"],
        ["worker", "west", "2.8", "GiB"],
    ]
    assert len([row for row in rows if "gpusim" in row[:3]]) == 1

    assert "Freed 512 MiB" in kernel.run("%gpumem free --on client").text
    assert (east.held(first.pid), west.held(second.pid)) == (GIB + CONTEXT, 2 * GIB + CONTEXT)

    kernel.run("%gpumem limit 3GB --on client")
    assert "Nothing was changed" in kernel.run("%gpumem limit 448GB --on client").text
    assert "Run Failed" not in kernel.value("str(client.get_worker_logs())")
    late = cluster.join("late", east)
    kernel.run("assert not on('east', 2100) and not on('west', 1100) and not on('late', 3100)")
    kernel.run("assert on('late', 3000)")
    assert east.held(late.pid) == 3000 * MIB + CONTEXT
    assert kernel.value("gm.limit().bytes") is None

    kernel.run("%gpumem limit off --on client")
    kernel.run("assert on('west', 1100)")


def test_a_dead_a_hung_and_a_bare_worker_each_get_a_row(cluster, make_machine):
    machine, kernel = make_machine(), cluster.kernel
    workers = {name: cluster.join(name, machine) for name in ("well", "dead", "hung")}
    cluster.join("bare", machine, package=False)
    assert kernel.value("sorted(gm.limit('1GB', on=client).workers)") == ["dead", "hung", "well"]
    workers["dead"].kill()
    wait_for(lambda: kernel.value("len(client.nthreads())") == 3)
    workers["hung"].send_signal(signal.SIGSTOP)

    rows = {
        line.split()[1]: line
        for line in kernel.run("%gpumem --on client").text.splitlines()
        if line.split()[:1] == ["worker"]
    }
    assert rows.keys() == {"well", "dead", "hung", "bare"}
    assert "has died" in rows["dead"]
    assert "did not answer" in rows["hung"]
    assert "lacks jupyter_gpumem" in rows["bare"]
    assert "Dask client, not a function" in kernel.run("%gpumem --on take", fails=True).error
