"""The hint under an out-of-memory error, judged by its figures and the commands that it gives."""

import re

import pytest

from tests.support import MIB


def hint(notebook, code):
    text = "\n".join(re.findall("(?m)^gpumem: (.*)", notebook.run(code, fails=True)))
    return re.findall(r"[\d.]+ [MG]iB", text), re.findall("`(.*?)`", text)


def test_a_traceback_that_pins_memory(notebook):
    notebook.run("def fit():\n    first = take(5120)\n    take(5120)")
    figures, [command] = hint(notebook, "fit()")
    assert figures == ["5.0 GiB"]
    assert notebook.freed_by(command) == 5120


def test_the_kernels_own_variables(notebook):
    assert hint(notebook, "held = take(5844)\ntake(4096)") == (["6.0 GiB"], ["%gpumem why"])


def test_the_users_limit(notebook):
    notebook.run("%gpumem limit 1GB")
    assert hint(notebook, "take(2048)") == (["1.0 GiB", "7.7 GiB"], ["%gpumem limit"])


def test_another_job_and_not_a_limit_that_would_not_help(notebook):
    notebook.gpu.jobs[4242] = 7168 * MIB
    notebook.run("%gpumem limit 1GB")
    assert hint(notebook, "take(2048)") == (["7.0 GiB"], ["%gpumem kill 4242"])


def test_more_than_the_gpu_has(notebook):
    assert hint(notebook, "take(10240)") == (["10.0 GiB"], [])


@pytest.mark.parametrize(
    "code",
    [
        "raise MemoryError",
        "%config GpumemMagics.hints = False\ntake(10240)",
        "%unload_ext jupyter_gpumem\ntake(10240)",
    ],
)
def test_no_hint(notebook, code):
    assert "gpumem:" not in notebook.run(code, fails=True)
