"""What `fit` recommends after a failure, against the true maximum and against two batch finders.

The true maximum is found by bisection over real runs of a few steps, to within 1%. Arguments
choose workloads by name.
"""

import contextlib
import sys
from collections.abc import Iterator

from benchmarks.common import row
from scripts import environments
from tests.fit import later_workloads, workloads
from tests.fit.trying import Bench
from tests.fit.workloads import RESET, Workload
from tests.support.kernel import Kernel
from tests.support.machine import Machine

# Each starts where the workload fails, or at its own default, and leaves `found` and `failed`.
PEERS = {
    "trainer-gpt2": (
        "accelerate's find_executable_batch_size",
        """
from accelerate.utils import find_executable_batch_size
tried = []
@find_executable_batch_size(starting_batch_size=64)
def train(size): tried.append(size); make(size, text).train()
train(); found, failed = tried[-1], len(tried) - 1""",
    ),
    "lightning": (
        "Lightning's scale_batch_size",
        """
from lightning.pytorch.tuner import Tuner
errors = torch.cuda.memory_stats()["num_ooms"]
model.batch_size = 2
Net.train_dataloader = lambda self: batches(self.batch_size, row, row, count=10_000)
found = Tuner(make()).scale_batch_size(model, mode="binsearch")
failed = torch.cuda.memory_stats()["num_ooms"] - errors""",
    ),
}


@contextlib.contextmanager
def bench_for(workload: Workload, python: str) -> Iterator[Bench]:
    with (
        contextlib.closing(Machine(mib=workload.mib)) as machine,
        contextlib.closing(Kernel.start(machine, python)) as kernel,
    ):
        yield Bench(kernel, workload)


def peer(bench: Bench) -> str:
    if bench.workload.name not in PEERS:
        return ""
    name, code = PEERS[bench.workload.name]
    bench.kernel.run(f"{RESET}\nbegan = time.monotonic(){code}\ntook = time.monotonic() - began")
    found, failed, took = bench.kernel.value("(found, failed, took)")
    return f"{name}: {found}, after {failed} failed runs, {took:.1f} s"


def measure(workload: Workload, python: str) -> None:
    with bench_for(workload, python) as bench:
        if bench.runs(workload.start):
            raise RuntimeError(f"{workload.name} does not run out of memory")
        answer = bench.fit()
        bench.prepare(answer)
        batch, runs = answer["batch"], bench.runs(answer["batch"])
        most = bench.true_maximum(batch if runs else 0, min(workload.start, 2 * batch))
        ours = f"{batch} of {most}, {batch / most:.0%}, {answer['seconds']:.1f} s"
        target = f"runs, at {workload.least:.0%} or more"
        met = runs and batch >= workload.least * most
        row(f"`fit`, {workload.name}", ours + ", fails" * (not runs), peer(bench), target, met=met)


def main() -> None:
    with contextlib.redirect_stdout(sys.stderr):
        python = str(environments.prepare("torch"))
    for workload in (*workloads.WORKLOADS, *later_workloads.WORKLOADS):
        if workload.name in sys.argv[1:] or not sys.argv[1:]:
            measure(workload, python)


if __name__ == "__main__":
    main()
