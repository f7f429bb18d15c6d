import os

import pytest

from scripts import environments
from tests.support import missing
from tests.support.kernel import Kernel
from tests.support.machine import Machine
from tests.support.server import Server


def _closing(make):
    made = []

    def factory(*arguments, **options):
        made.append(make(*arguments, **options))
        return made[-1]

    yield factory
    for each in reversed(made):
        each.close()


@pytest.fixture
def make_machine():
    yield from _closing(Machine)


@pytest.fixture
def machine(make_machine):
    """A simulated machine of this test's own, with one GPU of 8 GiB."""
    return make_machine()


@pytest.fixture
def gpu(make_machine):
    """For tests that hold on any GPU: the real one with GPUMEM_REAL_GPU=1, else a simulated one."""
    if os.environ.get("GPUMEM_REAL_GPU"):
        return make_machine(simulated=False)
    return make_machine(trace=1)


@pytest.fixture
def start_kernel(make_machine):
    yield from _closing(Kernel.start)


@pytest.fixture
def start_server(make_machine):
    yield from _closing(Server)


@pytest.fixture(scope="session")
def python_with():
    """The interpreter of a framework's environment."""

    def find(name):
        return str(environments.ready(name) or missing(f"no {name}: run make test-frameworks"))

    return find


@pytest.fixture
def root():
    if os.geteuid() != 0:
        missing("only root can be another user")
