"""The example command of CONTRIBUTING.md, followed to the letter in a copy of the package."""

import re
import shutil
import textwrap

from playwright.sync_api import expect

from tests.browser.lab import write_notebook
from tests.server.helpers import allocation
from tests.support import ROOT


def add_the_example(folder):
    package = shutil.copytree(ROOT / "jupyter_gpumem", folder / "jupyter_gpumem")
    steps = (ROOT / "CONTRIBUTING.md").read_text().partition("## Adding a command")[2]
    path = folder / re.search(r"`(jupyter_gpumem/features/\S+)`", steps)[1]
    path.parent.mkdir()
    path.write_text(textwrap.dedent(re.search(r"(?s)```python\n(.*?) *```", steps)[1]))
    table = (package / "commands.py").read_text()
    table = table.replace("from .features import ", "from .features import count, ")
    (package / "commands.py").write_text(table.replace("_FEATURES = (", "_FEATURES = (count, "))


def test_it_works_from_the_magic_over_rest_and_from_the_panel(machine, start_lab, tmp_path):
    add_the_example(tmp_path)
    env = machine.env()
    lab = start_lab(machine, env=env | {"PYTHONPATH": f"{tmp_path}:{env['PYTHONPATH']}"})
    cells = f"{allocation(100)}\nwheat = 1", "%gpumem count --verbose", "%gpumem help"
    write_notebook(lab.server, "a.ipynb", *cells)
    lab.visit()
    lab.show_sidebar()
    lab.open("a.ipynb")
    lab.run(0)
    expect(lab.run(1)).to_contain_text("wheat")
    expect(lab.run(2)).to_contain_text(re.compile(r"count \[--verbose\] +count the variables"))

    url = f"gpumem/holders/{lab.server.holder('a.ipynb')['id']}/count"
    message = lab.server.api("GET", url)["message"]
    assert re.fullmatch(r"\d+ variables.", message)
    assert "wheat" in lab.server.api("GET", f"{url}?verbose=true")["message"]

    lab.sidebar.button("More", "a.ipynb").click()
    lab.page.get_by_role("menuitem", name="Count variables").click()
    expect(lab.sidebar.row("a.ipynb")).to_contain_text(message)
    lab.screenshot("example-command")
