"""What the loaded extension adds to every cell.

Two kernels take turns to run `pass`, in random order, one with the extension loaded and one
without. A round trip lasts from the request until the kernel has replied and is idle. The figure
is the ratio of the medians, over several fresh pairs of kernels, since no two processes are
equally fast. The same is done for ipyexperiments, with its CPU backend, the cheapest that it has.
"""

import contextlib
import random
import statistics
import sys
import time

from benchmarks.common import TIMES, peer, row
from scripts import environments
from tests.support.kernel import Kernel
from tests.support.machine import Machine

WARM_UP = 20
TARGET = 1.03
LIMITED = "%load_ext jupyter_gpumem\n%gpumem limit 0.7"
ON_THE_GPU = "import torch; kept = torch.empty(1 << 20, device='cuda')"


def medians(
    python: str, set_up: str, *, pairs: int, rounds: int, both: str = ""
) -> tuple[float, float]:
    """The round trip with the set-up, and without."""
    chance = random.Random(0)
    samples: tuple[list[float], list[float]] = [], []
    for _ in range(pairs):
        with contextlib.ExitStack() as stack:
            machine = stack.enter_context(contextlib.closing(Machine()))
            kernels = [
                stack.enter_context(contextlib.closing(Kernel.start(machine, python)))
                for _ in samples
            ]
            chance.shuffle(kernels)
            kernels[0].run(set_up)
            for kernel in kernels if both else ():
                kernel.run(both)
            for count in range(WARM_UP + rounds):
                for index in chance.sample([0, 1], 2):
                    start = time.perf_counter()
                    kernels[index].run("pass")
                    if count >= WARM_UP:
                        samples[index].append(time.perf_counter() - start)
    return statistics.median(samples[0]), statistics.median(samples[1])


def compare(loaded: float, plain: float) -> str:
    return f"{loaded / plain:.2f}{TIMES} ({loaded * 1000:.2f} ms, plain {plain * 1000:.2f} ms)"


def main() -> None:
    python = peer("ipyexperiments", "ipyexperiments")
    ours = medians(sys.executable, "%load_ext jupyter_gpumem", pairs=5, rounds=300)
    experiment = "import ipyexperiments; experiment = ipyexperiments.IPyExperimentsCPU()"
    theirs = medians(python, experiment, pairs=1, rounds=60)
    row(
        "Round trip of a trivial cell",
        compare(*ours),
        f"ipyexperiments {compare(*theirs)}",
        f"at most {TARGET}{TIMES}",
        met=ours[0] <= TARGET * ours[1],
    )
    with contextlib.redirect_stdout(sys.stderr):
        python = str(environments.prepare("torch"))
    ours = medians(python, LIMITED, pairs=5, rounds=300, both=ON_THE_GPU)
    measure, target = "The same with PyTorch on the GPU and a limit", f"at most {TARGET}{TIMES}"
    row(measure, compare(*ours), "", target, met=ours[0] <= TARGET * ours[1])


if __name__ == "__main__":
    main()
