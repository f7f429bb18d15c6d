"""Colab's IPython and ipywidgets, on our oldest Python. The magics' and the widget's tests have a
`colab` case too."""

import importlib.metadata
import subprocess

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.frameworks


def test_installing_replaces_nothing(python_with):
    needed = [each for each in importlib.metadata.requires("jupyter_gpumem") if ";" not in each]
    command = [python_with("colab"), "-m", "pip", "install", "--dry-run", "--no-index", *needed]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Would install" not in done.stdout


def test_the_unit_tests_that_use_ipython_pass(python_with):
    files = [f"tests/unit/test_{each}.py" for each in ("free", "hint", "history", "parking", "why")]
    command = [python_with("colab"), "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
