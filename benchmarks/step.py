"""What watching and tracing add to a training step.

The step is a small network's forward pass, backward pass and AdamW update. The simulator computes
nothing, so there is no GPU time for our cost to hide behind. The settings take turns in one kernel,
and each figure is the median over the rounds of the ratio to the plain turn.

The panel polls once in 2 s, which is lost in the noise. So it polls 20 times as often here, and the
figure is a twentieth of what that adds.
"""

import contextlib
import random
import statistics
import sys
import threading
from collections.abc import Iterator

from benchmarks.common import POLL, POLL_SECONDS, TIMES, Connection, row
from scripts import environments
from tests.support.kernel import Kernel
from tests.support.machine import Machine
from tests.support.server import Server, add_kernelspec

ROUNDS, FASTER = 25, 20
SESSION = """
import time, torch, jupyter_gpumem as gm
layers = [each for _ in range(12) for each in (torch.nn.Linear(64, 64), torch.nn.ReLU())]
model = torch.nn.Sequential(*layers).cuda()
opt, batch = torch.optim.AdamW(model.parameters()), torch.ones(32, 64).cuda()
record = torch.cuda.memory._record_memory_history
def turn():
    start = time.perf_counter()
    for _ in range(150):
        opt.zero_grad()
        model(batch).sum().backward()
        opt.step()
    return (time.perf_counter() - start) / 150
"""


@contextlib.contextmanager
def switched(kernel: Kernel, on: str, off: str) -> Iterator[None]:
    kernel.value(f"bool({on})")
    yield
    kernel.value(f"bool({off})")


@contextlib.contextmanager
def polled(server: Server) -> Iterator[None]:
    done = threading.Event()

    def poll() -> None:
        with contextlib.closing(Connection(server)) as connection:
            while not done.wait(POLL_SECONDS / FASTER):
                connection.get(f"{POLL}&fresh=1")

    thread = threading.Thread(target=poll)
    thread.start()
    yield
    done.set()
    thread.join()


def main() -> None:
    with contextlib.redirect_stdout(sys.stderr):
        python = environments.prepare("torch")
    with contextlib.ExitStack() as stack:
        machine = stack.enter_context(contextlib.closing(Machine()))
        add_kernelspec(machine, "torch", python)
        server = stack.enter_context(contextlib.closing(Server(machine)))
        kernel = server.open("train.ipynb", "torch")
        kernel.run(f"{SESSION}turn();")
        settings = {
            "plain": contextlib.nullcontext,
            "polled": lambda: polled(server),
            "traced": lambda: switched(kernel, "gm.trace(True)", "gm.trace(False)"),
            "recorded": lambda: switched(kernel, "record()", "record(None)"),
        }
        rounds, chance = [], random.Random(0)
        for _ in range(ROUNDS):
            rounds.append({})
            for name in chance.sample(list(settings), len(settings)):
                with settings[name]():
                    rounds[-1][name] = kernel.value("turn()")
    ratio = {name: statistics.median(r[name] / r["plain"] for r in rounds) for name in settings}
    plain = f"plain {statistics.median(each['plain'] for each in rounds) * 1000:.1f} ms"
    watched, traced = 1 + (ratio["polled"] - 1) / FASTER, ratio["traced"]
    figure, target = f"{watched:.3f}{TIMES} ({plain})", f"at most 1.01{TIMES}"
    row("A training step while the panel polls", figure, "", target, met=watched <= 1.01)
    row(
        "A training step with `trace on`",
        f"{traced:.2f}{TIMES}",
        f"PyTorch's default recording {ratio['recorded']:.2f}{TIMES}",
        f"at most 1.15{TIMES}, and less than that",
        met=traced <= 1.15 and traced < ratio["recorded"],
    )


if __name__ == "__main__":
    main()
