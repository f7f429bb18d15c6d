"""How long `POST /api/sessions` takes, with a default limit, against a server without us.

The two servers take turns, in random order, and each kernel has finished starting before the
next request. The figure is the ratio of the medians.
"""

import contextlib
import random
import statistics
import time

from benchmarks.common import TIMES, WITHOUT_US, row, serve
from tests.support.machine import Machine
from tests.support.server import Server

ROUNDS, TARGET = 15, 1.5


def start(server: Server) -> float:
    began = time.perf_counter()
    session = server.start_session("timed.ipynb")
    seconds = time.perf_counter() - began
    server.connect(session["kernel"]["id"]).close()
    server.api("DELETE", f"api/sessions/{session['id']}")
    return seconds


def main() -> None:
    options = (
        "--GpumemApp.default_limit=0.5",
        WITHOUT_US,
    )
    chance = random.Random(0)
    with contextlib.ExitStack() as stack:
        machine = stack.enter_context(contextlib.closing(Machine()))
        samples: dict[Server, list[float]] = {serve(stack, machine, each): [] for each in options}
        for _ in range(ROUNDS):
            for server in chance.sample(list(samples), 2):
                samples[server].append(start(server))
    ours, plain = map(statistics.median, samples.values())
    figure = f"{ours / plain:.2f}{TIMES} ({ours * 1000:.1f} ms, plain {plain * 1000:.1f} ms)"
    row("Starting a session", figure, "", f"at most {TARGET}{TIMES}", met=ours <= TARGET * plain)


if __name__ == "__main__":
    main()
