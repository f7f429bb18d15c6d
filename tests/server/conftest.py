import os

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_start(tmp_path_factory):
    """Hide an optional import of jsonschema's, which is two thirds of a server's start-up."""
    folder = tmp_path_factory.mktemp("hidden")
    (folder / "rfc3987_syntax.py").write_text("raise ImportError")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture
def server(machine, start_server):
    return start_server(machine)
