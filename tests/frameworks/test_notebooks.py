import sys

import nbformat
import pytest

from tests.support import ROOT
from tests.support.server import add_kernelspec

pytestmark = pytest.mark.frameworks

PROMISES = {
    "tour": ["(70%) per GPU", "this kernel", "history[...]", "peak", "Freed", "Deleted history"],
    "recover-from-oom": ["traceback now pins", "last traceback", "Freed", "batches of 64"],
}


@pytest.mark.parametrize("name", PROMISES)
def test_notebook_runs_and_shows_what_it_promises(gpu, python_with, name):
    add_kernelspec(gpu, "torch", python_with("torch"))
    command = [
        *(sys.executable, "-m", "nbconvert", "--execute", "--to=notebook", "--stdout"),
        *("--ExecutePreprocessor.kernel_name=torch", ROOT / "notebooks" / f"{name}.ipynb"),
    ]
    result = gpu.run(command)
    assert result.returncode == 0, result.stderr
    text = "".join(
        output.get("text") or output.get("data", {}).get("text/plain", "")
        for cell in nbformat.reads(result.stdout, 4).cells
        for output in cell.get("outputs", [])
    )
    for phrase in PROMISES[name]:  # in this order
        assert phrase in text
        text = text.partition(phrase)[2]
