"""What `limit --children` must leave alone in a process that uses no GPU."""

import ast
import os
import subprocess
import sys

import pytest

from jupyter_gpumem.core.sizes import parse_limit
from jupyter_gpumem.features.limit import children


@pytest.fixture
def export(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    yield lambda: children.export(parse_limit("1GB"))
    children.export(None)


def child(code, *flags):
    done = subprocess.run([sys.executable, *flags, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_users_sitecustomize_and_path_keep_working(export, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import sys, sitecustomize; print((sitecustomize.MARK, sys.path, sorted(sys.modules)))"
    plain = ast.literal_eval(child(code).stdout)
    export()
    assert ast.literal_eval(child(code).stdout) == plain
    children.export(None)
    assert os.environ["PYTHONPATH"] == str(tmp_path)


def test_an_error_in_their_sitecustomize_is_still_reported(export, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import their_missing_module")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    export()
    assert "their_missing_module" in child("pass").stderr


@pytest.mark.parametrize("flag", ["-B", "-I", "-S", "-Werror"])
def test_any_child_starts_silently(export, flag):
    export()
    assert child("pass", flag).stderr == ""


def test_a_framework_that_is_missing_is_still_missing(export):
    export()
    code = "import importlib.util; print(importlib.util.find_spec('torch'))"
    done = child(code)
    assert (done.stdout, done.stderr) == ("None\n", "")


def test_a_cell_that_sets_the_path_does_not_lose_the_cap(machine, start_kernel):
    kernel = start_kernel(machine)
    kernel.run("%load_ext jupyter_gpumem\n%gpumem limit 1GB --children")
    kernel.run("import os; os.environ['PYTHONPATH'] = 'src'")
    ours, theirs = kernel.value("os.environ['PYTHONPATH']").split(os.pathsep)
    assert (os.path.basename(ours), theirs) == ("child_site", "src")
