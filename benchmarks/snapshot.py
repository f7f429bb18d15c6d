"""The CPU cost of a repeated snapshot, on the simulated driver.

    python -m benchmarks.snapshot

Each contender is a process of its own that takes snapshots of the same machine: 8 GPUs, with
jobs spread evenly over them. The figure is its CPU time, all threads and the kernel's share
included, for one snapshot. Contenders take turns in short rounds, so that the machine's load
touches all alike, and the mean of the rounds counts.

- bare: the pynvml calls for the same figures: memory, load and the three lists of processes.
  pynvml asks twice for a list that is not empty, first for its length; ours asks once.
- ours: `Monitor.snapshot()`. Most snapshots reuse the last table of processes, so there are two
  figures. "Table reused" is such a snapshot. "Amortised" moves the scanner's clock on by 2 s for
  each snapshot, the panel's rate, and so includes its share of routine looks and full scans.
- nvitop: `take_snapshots()`; gpustat: `new_query()`. Both give more figures than these.

The last rows poll every 2 s in real time, for a minute, beside 2,000 sleeping processes. Some
memory is unattributed, so scans also look for who has the GPU open, which is their dearer case.

A simulated NVML call reads files. It costs what the simulator makes it cost, and not what a
driver's does, so the ratios hold for this simulator only; the milliseconds above bare are the
contender's own work. "Linear" is taken as at most ten times the cost for ten times the
processes, and "rare" as at most two scans a minute.
"""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.common import TIMES, row
from scripts import environments
from tests.support import ROOT
from tests.support.machine import Machine

GPUS, JOBS, CROWD = 8, 64, 2000
POLL_SECONDS, POLLS, ROUNDS = 2.0, 30, 6

_OURS = """
from jupyter_gpumem.machine.processes import scanner
from jupyter_gpumem.machine.readings import Viewer
from jupyter_gpumem.monitor.monitor import Monitor
monitor = Monitor(Viewer(os.getpid(), is_server=True))
def take():
    snapshot = monitor.snapshot()
    assert not snapshot.stale
    return len(snapshot.holders)
"""
_CLOCK = """
import types
clock, plain = [0.0], take
scanner.time = types.SimpleNamespace(monotonic=lambda: clock[0])
def take():
    clock[0] += {step}
    return plain()
"""
_CONTENDERS = {
    "bare": """
import pynvml as n
n.nvmlInit()
gpus = [n.nvmlDeviceGetHandleByIndex(index) for index in range(n.nvmlDeviceGetCount())]
def take():
    found = 0
    for gpu in gpus:
        n.nvmlDeviceGetMemoryInfo(gpu, version=n.nvmlMemory_v2)
        n.nvmlDeviceGetUtilizationRates(gpu)
        found += len(n.nvmlDeviceGetComputeRunningProcesses(gpu))
        n.nvmlDeviceGetGraphicsRunningProcesses(gpu)
        n.nvmlDeviceGetMPSComputeRunningProcesses(gpu)
    return found
""",
    "table reused": _OURS + _CLOCK.format(step=0),
    "amortised": _OURS + _CLOCK.format(step=POLL_SECONDS),
    "nvitop": "import nvitop\ndef take(): return len(nvitop.take_snapshots().gpu_processes)",
    "gpustat": "import gpustat\ndef take(): return sum(len(gpu.processes) for gpu in "
    "gpustat.new_query())",
}
_ROUND = """
for line in sys.stdin:
    started = time.process_time()
    for _ in range(int(line)):
        found = take()
    print((time.process_time() - started) / int(line), found, flush=True)
"""
_POLLING = f"""
take(); time.sleep({POLL_SECONDS}); take()
scans, cpu, started = monitor.scanner.scans, time.process_time(), time.monotonic()
for _ in range({POLLS}):
    time.sleep({POLL_SECONDS})
    take()
seconds = time.monotonic() - started
print((monitor.scanner.scans - scans) * 60 / seconds, (time.process_time() - cpu) / seconds)
"""
# Forks that each start CUDA for themselves are as many jobs, and share their RAM.
_JOBS = """
import ctypes
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
for number in range({count}):
    if not os.fork():
        cuda.cuInit(0)
        error = cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), number % {gpus})
        os.write(1, b"%d\\n" % error)
        break
time.sleep(600)
"""


def _python(machine: Machine, code: str, python: object = sys.executable) -> subprocess.Popen[str]:
    command = [str(python), "-c", f"import os, sys, time\n{code}"]
    env = machine.env(PYTHONPATH=str(ROOT))
    return machine.spawn(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


@contextlib.contextmanager
def _machine(jobs: int) -> Iterator[Machine]:
    with contextlib.closing(Machine(gpus=GPUS, mib=81920)) as machine:
        launcher = _python(machine, _JOBS.format(count=jobs, gpus=GPUS))
        assert all(launcher.stdout.readline() == "0\n" for _ in range(jobs))
        yield machine


def _compare(jobs: int, pythons: dict[str, object], repeats: int) -> dict[str, float]:
    """Each contender's milliseconds of CPU for one snapshot."""
    with _machine(jobs) as machine:
        contenders = {
            name: _python(machine, _CONTENDERS[name] + _ROUND, python)
            for name, python in pythons.items()
        }
        rounds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(1 + ROUNDS):
            for name, contender in contenders.items():
                slow = name in ("nvitop", "gpustat")  # they sleep within a snapshot
                print(3 if slow else repeats, file=contender.stdin, flush=True)
                seconds, found = contender.stdout.readline().split()
                assert int(found) == jobs, f"{name} found {found} of {jobs} jobs"
                rounds[name].append(float(seconds) * 1000)
    return {name: statistics.mean(figures[1:]) for name, figures in rounds.items()}


def _poll_in_a_crowd() -> tuple[float, float]:
    """Scans in a minute, and the share of a core that polling takes, scans and NVML included."""
    with _machine(JOBS) as machine:
        job = machine.hold(1024, workers=2)
        job.kill()
        sleepers = f"for _ in $(seq {CROWD}); do sleep 600 & done; echo; wait"
        env = machine.env(LD_PRELOAD="")
        machine.spawn(["sh", "-c", sleepers], env=env, stdout=subprocess.PIPE).stdout.readline()
        scans, share = _python(machine, _OURS + _POLLING).stdout.readline().split()
    return float(scans), float(share)


def main() -> None:
    with contextlib.redirect_stdout(sys.stderr):
        peers = environments.prepare("peers-snapshot", ["nvitop", "gpustat"])
    ours = ("table reused", "amortised")
    pythons: dict[str, object] = dict.fromkeys(["bare", *ours], sys.executable)
    few = _compare(JOBS, pythons | dict.fromkeys(["nvitop", "gpustat"], peers), repeats=20)

    def cost(costs: dict[str, float], name: str) -> str:
        return f"{costs[name]:.1f} ms ({costs[name] / costs['bare']:.2f}{TIMES})"

    others = ", ".join(f"{name} {cost(few, name)}" for name in ("bare", "nvitop", "gpustat"))
    for name in ours:
        measure = f"CPU for a snapshot, {GPUS} GPUs, {JOBS} processes, {name}"
        met = few[name] <= 2 * few["bare"]
        row(measure, cost(few, name), others, f"at most 2{TIMES} bare", met=met)

    many = _compare(10 * JOBS, pythons, repeats=10)
    for name in ours:
        growth = many[name] / few[name]
        figure = f"{cost(many, name)}, {growth:.1f} times that for {JOBS}"
        measure = f"The same with {10 * JOBS} processes, {name}"
        row(measure, figure, f"bare {cost(many, 'bare')}", "linear", met=growth <= 10)

    scans, share = _poll_in_a_crowd()
    crowd = f"polled every {POLL_SECONDS:.0f} s beside {CROWD:,} unrelated processes"
    row(f"Full scans, {crowd}", f"{scans:.1f} a minute", "", "rare", met=scans <= 2)
    row(f"All CPU, {crowd}", f"{share:.2%} of a core", "", "under 1%", met=share < 0.01)


if __name__ == "__main__":
    main()
