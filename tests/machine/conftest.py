import pytest

from tests.machine.scenes import Place


@pytest.fixture
def host(machine):
    return Place(machine)
