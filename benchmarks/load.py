"""How long %load_ext takes, beside `import ipywidgets`.

Each is timed inside a fresh kernel, in alternation, and the medians are compared. No server has
attached to these kernels, so %load_ext has everything left to do. A first, untimed pair fills a
cache of bytecode, as installing a package does.
"""

import contextlib
import statistics

from benchmarks.common import row
from tests.support.kernel import Kernel
from tests.support.machine import Machine

PAIRS = 9
STATEMENTS = ("%load_ext jupyter_gpumem", "import ipywidgets")


def seconds(machine: Machine, statement: str) -> float:
    cache = str(machine.folder / "bytecode")
    env = machine.env(PYTHONPYCACHEPREFIX=cache, PYTHONDONTWRITEBYTECODE="")
    with contextlib.closing(Kernel.start(machine, env=env)) as kernel:
        kernel.run("from time import perf_counter as now")
        kernel.run(f"start = now()\n{statement}\ntook = now() - start")
        return float(kernel.value("took"))


def main() -> None:
    with contextlib.closing(Machine()) as machine:
        pairs = [[seconds(machine, each) for each in STATEMENTS] for _ in range(1 + PAIRS)]
    ours, theirs = (statistics.median(column) * 1000 for column in zip(*pairs[1:], strict=True))
    peer = f"`import ipywidgets` {theirs:.0f} ms"
    row("`%load_ext`", f"{ours:.0f} ms", peer, "less than the peer", met=ours < theirs)


if __name__ == "__main__":
    main()
