"""%%gpumem and gm.measure()."""

import pytest

from jupyter_gpumem.core.sizes import format_bytes
from tests.frameworks.holding import Notebook

pytestmark = pytest.mark.frameworks


def test_change_and_peak(gpu, start_kernel, python_with):
    notebook = Notebook.start(gpu, start_kernel, python_with)
    one, two, six = (format_bytes(units * notebook.unit) for units in (1, 2, 6))

    def measured(body):
        notebook.run(f"with gm.measure() as m:\n    {body}")
        change, peak, exact = notebook.value("(m.change, m.peak, m.exact)")
        return change / notebook.unit, peak / notebook.unit, exact

    assert measured("kept = take(1); take(4)") == (1, 5, True)
    assert notebook.value("m.devices[0].driver_change") == notebook.held()

    assert f"change +{one}, peak {six};" in notebook.run("%%gpumem\nmore = take(1); take(4);").text
    assert measured("del more") == (-1, 2, False)
    text = notebook.run("%%gpumem\nmore = take(1)").text
    assert f"change +{one}, peak at least {two};" in text
    assert notebook.value("torch.cuda.max_memory_allocated()") == 6 * notebook.unit

    # A peak below the maximum, held until the sampler has seen it.
    wait = "while max(m._highest.values()) < 4 * UNIT: pass"
    assert measured(f"passing = take(2)\n    {wait}\n    del passing") == (0, 4, False)
    assert measured("torch.cuda.reset_peak_memory_stats(); take(1)") == (0, 3, False)

    notebook.run("%gpumem free kept more")
    cell = notebook.run("%%gpumem\ntrain()", fails=True)
    assert cell.error.startswith("OutOfMemoryError")
    assert f"peak {format_bytes(15 * notebook.unit)};" in cell.text
    assert "has piled up 5 results" in cell.text
    with notebook.giving_back(15):
        notebook.run("%gpumem free")


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_a_framework_that_starts_inside_the_block(gpu, start_kernel, python_with, framework):
    notebook = Notebook.start(gpu, start_kernel, python_with, framework)
    notebook.run("with gm.measure() as m:\n    kept = take(0.5)\n    take(0.25)")
    change, peak, exact = notebook.value("(m.change, m.peak, m.exact)")
    assert exact
    assert change == pytest.approx(0.5 * notebook.unit, rel=0.01)
    assert peak == pytest.approx(0.75 * notebook.unit, rel=0.01)
