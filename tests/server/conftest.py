import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_start():
    """Hide an optional import of jsonschema's, which is two thirds of a server's start-up."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        os.chmod(folder, 0o755)  # for servers under other accounts
        Path(folder, "rfc3987_syntax.py").write_text("raise ImportError")
        patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        yield


@pytest.fixture
def server(machine, start_server):
    return start_server(machine)
