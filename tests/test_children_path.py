"""A child finds the cap whatever becomes of PYTHONPATH."""

import pytest

PROBE = "import sys; print('capped', any('Trigger' in repr(each) for each in sys.meta_path))"


@pytest.fixture
def kernel(machine, start_kernel):
    (machine.folder / "probe.py").write_text(PROBE)
    kernel = start_kernel(machine)
    kernel.run("%load_ext jupyter_gpumem\n%gpumem limit 0.25 --children")
    # The interpreter outside this environment lacks the package.
    kernel.run("import os, subprocess, sys; ours, bare = sys.executable, sys._base_executable")
    return kernel


def test_the_cap_outlasts_each_way_to_replace_pythonpath(kernel):
    for cell in (
        "!PYTHONPATH=. {bare} probe.py",
        "!cd . && export PYTHONPATH=src; {bare} probe.py",
        "def run(script):\n    !PYTHONPATH=. {bare} {script}\nrun('probe.py')",
        "lines = !PYTHONPATH=. {bare} probe.py\nprint(*lines)",
        "%env PYTHONPATH=/nowhere\n!{bare} probe.py",
        "os.environ['PYTHONPATH'] = '.'\n!{bare} probe.py",
        "del os.environ['PYTHONPATH']\n!{bare} probe.py",
        "!sh -c 'PYTHONPATH=. {ours} probe.py'",
        "%%bash\nPYTHONPATH=. python probe.py",
    ):
        assert "capped True" in kernel.run(cell).text, cell
    kernel.run("%env PYTHONPATH=mine\n%gpumem limit off")
    assert kernel.value("os.environ['PYTHONPATH']") == "mine"
    assert "capped False" in kernel.run("!PYTHONPATH=. {ours} probe.py").text
