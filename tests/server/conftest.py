import pytest


@pytest.fixture
def server(machine, start_server):
    return start_server(machine)
