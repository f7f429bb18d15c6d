"""One notebook lends its GPU memory to another, from the sidebar."""

import pytest
from playwright.sync_api import expect

from tests.browser.lab import write_notebook
from tests.casebook.case import PRELUDES
from tests.support import CONTEXT
from tests.support.server import add_kernelspec

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(400)]

FIRST = "model = nn.Linear(8192, 8192).cuda()\ndata = gpu(3000)\nsteps = torch.arange(5).cuda()"


def test_park_one_notebook_so_that_another_can_run(machine, start_lab, python_with):
    add_kernelspec(machine, "torch", python_with("torch"))
    lab, prelude = start_lab(machine), PRELUDES["torch"]
    write_notebook(lab.server, "lunch.ipynb", prelude + FIRST, "steps.tolist()", kernel="torch")
    cells = prelude, "batch = gpu(6000)", "%gpumem free batch"
    write_notebook(lab.server, "urgent.ipynb", *cells, kernel="torch")
    lab.visit()
    lab.show_sidebar()
    lab.open("lunch.ipynb")
    lab.run(0)
    row, [pid] = lab.sidebar.row("lunch.ipynb"), lab.server.holder("lunch.ipynb")["pids"]
    lab.open("urgent.ipynb")
    lab.run(0)
    expect(lab.run(1)).to_contain_text("OutOfMemoryError")
    toast = lab.page.locator(".Toastify__toast")
    expect(toast).to_contain_text("lunch.ipynb holds 3.5 GiB")
    lab.screenshot("park-offer")
    toast.get_by_text("Park it").click()
    expect(row).to_contain_text("parked, 3.2 GiB in RAM")
    expect(row).to_contain_text("The GPU got 3.2 GiB back")
    assert machine.held(pid) == CONTEXT
    expect(lab.run(1)).not_to_contain_text("OutOfMemoryError")

    lab.open("lunch.ipynb")
    expect(lab.run(1)).to_contain_text("urgent.ipynb holds 6.2 GiB")
    lab.sidebar.button("Details", "lunch.ipynb").click()
    expect(row).to_contain_text("In RAM")
    lab.screenshot("park-taken")

    lab.open("urgent.ipynb")
    lab.run(2)
    lab.open("lunch.ipynb")
    expect(lab.run(1)).to_contain_text("[0, 1, 2, 3, 4]")
    lab.sidebar.button("Park", "lunch.ipynb").click()
    lab.sidebar.button("Unpark", "lunch.ipynb").click()
    expect(row).to_contain_text("3.2 GiB is back on the GPU")
