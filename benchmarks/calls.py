"""How many NVML calls a server makes for no tab, for 1 and for 20.

The simulator logs every call with its pid. Servers run side by side on one machine with 2 GPUs,
each with a notebook, and their calls are counted over the same 20 s. Our tabs poll every 2 s,
spread evenly over that interval. Each of nvdashboard's has one chart open, at its default of
100 ms. The server with no tab has had one before, so its driver is loaded.
"""

import collections
import contextlib
import time

from benchmarks.common import POLL_SECONDS, chart, nvdashboard, panel, row, serve
from tests.support.machine import Machine

SECONDS = 20
TABS = 20


def main() -> None:
    python = nvdashboard()
    with contextlib.ExitStack() as stack:
        machine = stack.enter_context(contextlib.closing(Machine(gpus=2, trace=1)))
        ours = {tabs: serve(stack, machine) for tabs in (0, 1, TABS)}
        theirs = {tabs: serve(stack, machine, python=python) for tabs in (1, TABS)}
        for tabs, server in theirs.items():
            for _ in range(tabs):
                stack.enter_context(chart(server))
        for tabs, server in ours.items():
            server.snapshot()
            for index in range(tabs):
                stack.enter_context(panel(server, delay=POLL_SECONDS * index / tabs))
        time.sleep(1.5 * POLL_SECONDS)
        start = time.monotonic()
        earlier = len(machine.trace())
        time.sleep(SECONDS - (time.monotonic() - start))
        calls = collections.Counter(pid for pid, _ in machine.trace()[earlier:])
    none, one, many = (calls[server.process.pid] for server in ours.values())
    their_one, their_many = (calls[server.process.pid] for server in theirs.values())
    row(
        f"NVML calls in {SECONDS} s",
        f"{many} for {TABS} tabs, {one} for 1, {none} for none",
        f"nvdashboard {their_many:,} for {TABS} tabs, {their_one:,} for 1",
        f"the same for {TABS} tabs as for 1; none when nobody looks",
        met=0 < many <= one and none == 0,
    )


if __name__ == "__main__":
    main()
