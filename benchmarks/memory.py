"""Whether the server grows under 100,000 polls, while kernels come and go.

The polls follow each other without a pause, and every 50th asks for a fresh snapshot. Three
notebooks are open. After each 2,500 polls the oldest is shut down, and a new one starts and takes
GPU memory. The server's resident memory after the first fifth is compared with that at the end.
The same kernels then run on a server without the extension, whose `api/status` is polled, since
Jupyter Server grows by itself. Flat is less than 2 MiB beyond that, and no more open files.

The kernels are driven directly and not over the server's websocket, for each of which Jupyter
Server 2.21 keeps about 80 KiB, with or without this extension.
"""

import contextlib

import psutil

from benchmarks.common import POLL, WITHOUT_US, Connection, row, serve
from tests.server.helpers import allocation
from tests.support import MIB
from tests.support.machine import Machine

POLLS, PER_KERNEL, PER_FRESH = 100_000, 2_500, 50
OPEN_NOTEBOOKS = 3
FLAT_BYTES = 2 * MIB


def growth(poll: str, *arguments: str) -> tuple[int, int]:
    """In bytes and in open files."""
    with contextlib.ExitStack() as stack:
        machine = stack.enter_context(contextlib.closing(Machine()))
        server = serve(stack, machine, *arguments)
        process = psutil.Process(server.process.pid)
        connection = stack.enter_context(contextlib.closing(Connection(server)))
        sessions, figures = server.api("GET", "api/sessions"), []
        for turn in range(POLLS // PER_KERNEL):
            if len(sessions) == OPEN_NOTEBOOKS:
                server.api("DELETE", f"api/sessions/{sessions.pop(0)['id']}")
            sessions.append(server.start_session(f"{turn}.ipynb"))
            with contextlib.closing(server.connect(sessions[-1]["kernel"]["id"])) as kernel:
                kernel.run(allocation(100))
            for count in range(PER_KERNEL):
                connection.get(poll if count % PER_FRESH else f"{poll}&fresh=1")
            figures.append((process.memory_info().rss, process.num_fds()))
    (before, files_before), (after, files_after) = figures[len(figures) // 5 - 1], figures[-1]
    return after - before, files_after - files_before


def main() -> None:
    ours, files = growth(POLL)
    plain, _ = growth("api/status?no_track_activity=1", WITHOUT_US)
    row(
        f"Server memory over {POLLS:,} polls and {POLLS // PER_KERNEL} kernels",
        f"{(ours - plain) / MIB:+.1f} MiB of our own; {files:+} open files",
        f"Jupyter Server alone {plain / MIB:+.1f} MiB",
        "flat",
        met=ours - plain < FLAT_BYTES and files <= 0,
    )


if __name__ == "__main__":
    main()
