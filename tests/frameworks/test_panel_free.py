"""The panel's Free and why, through a real server, in kernels that lack this package."""

import pytest

from tests.frameworks.holding import Notebook
from tests.support import wait_for
from tests.support.server import add_kernelspec

pytestmark = pytest.mark.frameworks

NAME = "train.ipynb"


class Panel:
    def __init__(self, machine, start_server, python_with, index=0):
        add_kernelspec(machine, "bare", python_with("torch"), package=False)
        self.server = start_server(machine)
        self.notebook = Notebook(machine, self.server.open(NAME, "bare"), index=index)
        self.notebook.run("import jupyter_gpumem", fails=True)

    def press(self, action, **body):
        return self.server.act(self.server.holder(NAME), action, body or None).json()

    def outcome(self):
        def finished():
            answer = self.server.holder(NAME)["deferred"]
            return answer["status"] != "queued" and answer

        return wait_for(finished)


@pytest.fixture
def panel(gpu, start_server, python_with):
    return Panel(gpu, start_server, python_with)


def test_free_and_why_on_an_idle_kernel(panel):
    notebook = panel.notebook
    shown = notebook.run("kept = take(1)\ntake(2)").count
    notebook.run("train()", fails=True)
    (device,) = panel.press("why")["devices"]
    assert sum(part["bytes"] for part in device["parts"]) == notebook.held()
    assert [(part["kind"], part["bytes"] / notebook.unit) for part in device["parts"][:3]] == [
        ("variable", 1),
        ("traceback", 12),
        ("output", 2),
    ]
    with notebook.giving_back(12):
        answer = panel.press("free")
    assert (answer["status"], answer["freed"]) == ("done", 12 * notebook.unit)
    [kept] = answer["kept"]
    assert (kept["label"], kept["bytes"]) == (f"Out[{shown}]", 2 * notebook.unit)
    with notebook.giving_back(2):
        assert panel.press("free", all=True, targets=kept["targets"])["kept"] == []
    assert notebook.run("assert kept.numel() == UNIT").count == shown + 2


def test_free_on_a_busy_kernel_happens_when_the_cell_ends(panel):
    notebook = panel.notebook
    notebook.begin("take(2)", then="kept = take(3)\ntake(4);")
    with notebook.giving_back(0):
        assert panel.press("free")["status"] == "queued"
    notebook.finish()
    assert panel.outcome()["freed"] == 6 * notebook.unit

    # Cells that wait behind it neither delay it nor enter its figure.
    notebook.begin("take(2)")
    assert panel.press("free")["status"] == "queued"
    notebook.kernel.client.execute("reserved = torch.cuda.memory_reserved()\nmore = take(5)")
    notebook.finish()
    assert panel.outcome()["freed"] == 2 * notebook.unit
    assert notebook.value("reserved") == 3 * notebook.unit

    # The kernel is still replying with the error when the cell ends.
    notebook.begin("", then="train()")
    assert panel.press("free")["status"] == "queued"
    notebook.kernel.client.execute("pass")
    notebook.finish()
    assert panel.outcome()["freed"] == 6 * notebook.unit


def test_a_confirmation_does_not_cover_what_the_running_cell_leaves(panel):
    notebook = panel.notebook
    notebook.run("take(1)")
    panel.press("free")  # what printing it has cached
    notebook.begin("def fit():\n    model = take(2)\n    pause()\n    1 / 0\nfit()")
    assert panel.press("free", all=True)["status"] == "queued"
    notebook.finish()
    answer = panel.outcome()
    assert answer["freed"] == notebook.unit
    assert [each["bytes"] for each in answer["kept"]] == [2 * notebook.unit]


def test_a_kernel_on_gpu_1_gains_no_context_on_gpu_0(make_machine, start_server, python_with):
    machine = make_machine(gpus=2)
    panel = Panel(machine, start_server, python_with, index=1)
    notebook = panel.notebook
    notebook.run("kept = take(1, 'cuda:1')\ntake(2, 'cuda:1');")
    assert [device["index"] for device in panel.press("why")["devices"]] == [1]
    with notebook.giving_back(2):
        assert panel.press("free")["freed"] == 2 * notebook.unit
    assert notebook.kernel.pid not in machine.gpus()[0]["pids"]

    notebook.run("take(1, 'cuda:0'), take(3, 'cuda:1');")
    assert panel.press("free")["freed"] == 4 * notebook.unit
