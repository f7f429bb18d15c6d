"""What each kind of caller may do to each kind of holder."""

import pytest

from jupyter_gpumem.monitor.snapshot import Holder
from jupyter_gpumem.monitor.survey import Survey
from jupyter_gpumem.policy import Access, Caller, offer

KERNEL = Holder("kernel", "kernel", "a.ipynb", pids=(10,))
JOB = Holder("job", "process", "train.py", pids=(20,))
PROTECTED = Holder("protected", "process", "Xorg", pids=(30,))
IN_KERNEL = {"free", "history", "limit", "park", "unpark", "why"}
ALL = IN_KERNEL | {"restart", "stop"}


def server(no_agent=None, **options):
    access = Access(no_agent, managed=True)
    return Caller(lambda holder: access if holder.kind == "kernel" else None, **options)


def offered(caller, commands=(*IN_KERNEL, "trim", "from-a-later-release")):
    survey = Survey(
        0.0,
        holders=(KERNEL, JOB, PROTECTED),
        refusals={"kernel": None, "job": None, "protected": "is a display server"},
        statuses={10: {"commands": commands}},
    )
    kernel, job, protected = offer(survey, caller).holders
    assert (protected.actions, list(protected.unavailable)) == ((), ["stop"])
    return kernel, job


@pytest.mark.parametrize(
    ("caller", "on_the_kernel", "on_the_job"),
    [
        (Caller(), {"stop"}, {"stop"}),
        (Caller(signals_live_kernels=False), set(), {"stop"}),
        (server(), ALL, {"stop"}),
        (server("it is not Python"), {"restart", "stop"}, {"stop"}),
        (server(read_only=True), {"why", "history"}, set()),
        (server(granted=["write"]), {"restart", "stop"}, set()),
        (server(granted=["execute"]), IN_KERNEL, set()),
    ],
)
def test_actions(caller, on_the_kernel, on_the_job):
    kernel, job = offered(caller)
    assert (set(kernel.actions), set(job.actions)) == (on_the_kernel, on_the_job)


def test_a_kernel_is_offered_only_the_commands_that_it_has():
    kernel, _ = offered(server(), commands=["why"])
    assert (set(kernel.actions), set(kernel.unavailable)) == (
        {"why", "restart", "stop"},
        ALL - {"why", "restart", "stop"},
    )
