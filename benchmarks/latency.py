"""How much an open panel delays the server's other requests.

Four servers, each with a notebook, run side by side on a simulated machine with 2 GPUs and 4 jobs,
where each NVML call takes 2 ms: ours with the panel polling every 2 s, the same without the
extension, nvdashboard's with one chart open at its default of 100 ms, and the same with none.
GET /api/status goes to them in shuffled turns, each after a random pause, so that requests meet a
stall as often as a user's would. The figure is the ratio of the 95th percentiles within each pair.
Then the driver hangs, and the measurement is repeated.
"""

import contextlib
import random
import statistics
import time

from benchmarks.common import TIMES, Connection, chart, nvdashboard, panel, row, serve
from tests.support import wait_for
from tests.support.machine import Machine
from tests.support.server import Server

ROUNDS, WARM_UP = 1500, 50
TARGET = 1.2
NO_ANSWER_SECONDS = 5


def p95(servers: list[Server]) -> list[float]:
    chance = random.Random(0)
    samples: dict[Connection, list[float]] = {Connection(server): [] for server in servers}
    for _ in range(WARM_UP + ROUNDS):
        for connection in chance.sample(list(samples), len(samples)):
            time.sleep(chance.uniform(0, 0.008))
            samples[connection].append(connection.get("api/status"))
    for connection in samples:
        connection.close()
    return [statistics.quantiles(each[WARM_UP:], n=20)[-1] for each in samples.values()]


def compare(busy: float, idle: float) -> str:
    return f"{busy / idle:.2f}{TIMES} ({busy * 1000:.1f} ms, idle {idle * 1000:.1f} ms)"


def report(measure: str, ours: float, idle: float, peer: str) -> None:
    target = f"at most {TARGET}{TIMES}"
    row(measure, compare(ours, idle), f"nvdashboard {peer}", target, met=ours <= TARGET * idle)


def main() -> None:
    python = nvdashboard()
    with contextlib.ExitStack() as stack:
        machine = stack.enter_context(contextlib.closing(Machine(gpus=2, latency_us=2000)))
        for index in range(4):
            machine.hold(500, gpu=index % 2)
        ours = serve(stack, machine)
        bare = serve(stack, machine, "--ServerApp.jpserver_extensions=jupyter_gpumem=False")
        theirs, theirs_idle = (serve(stack, machine, python=python) for _ in range(2))
        stack.enter_context(panel(ours))
        stack.enter_context(chart(theirs))

        figures = p95([ours, bare, theirs, theirs_idle])
        report("Server p95 latency, panel open", *figures[:2], compare(*figures[2:]))

        machine.set(hang=1)
        wait_for(lambda: ours.snapshot()["stale"])
        try:
            with contextlib.closing(Connection(theirs, NO_ANSWER_SECONDS)) as connection:
                peer = f"answers in {connection.get('api/status') * 1000:.1f} ms"
        except TimeoutError:
            peer = f"gives no answer in {NO_ANSWER_SECONDS} s"
        report("Server p95 latency, driver hung", *p95([ours, bare]), peer)


if __name__ == "__main__":
    main()
