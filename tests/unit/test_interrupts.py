"""An interrupt at any point of a search leaves nothing pinned, and hides no deletion."""

import gc
import itertools
import sys

import pytest

from tests.support import MIB


def interrupt(monkeypatch, owner, name, *, at_call):
    calls, original = itertools.count(1), getattr(owner, name)

    def interrupted(*arguments, **options):
        if next(calls) == at_call:
            raise KeyboardInterrupt
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize("cell", ["%gpumem why", "gm.why()", "%gpumem free b"])
def test_the_traceback_of_an_interrupted_search_pins_nothing(notebook, monkeypatch, cell):
    notebook.run("a, b = take(10), [take(20), take(30)]")
    interrupt(monkeypatch, notebook.adapter, "blocks", at_call=2)
    notebook.run(cell, fails=True)
    assert (sys.last_type, gc.isenabled()) == (KeyboardInterrupt, True)
    del notebook.names["a"], notebook.names["b"]
    assert notebook.gpu.allocated == 0


@pytest.mark.parametrize(("step", "deleted"), [("blocks", False), ("release", True)])
def test_an_interrupted_free_says_whether_it_deleted(notebook, monkeypatch, step, deleted):
    notebook.run("a = take(10)")
    interrupt(monkeypatch, notebook.adapter, step, at_call=1)
    text = notebook.run("%gpumem free a", fails=True)
    assert ("a" not in notebook.names, "Deleted a." in text) == (deleted, deleted)
    assert notebook.gpu.allocated == 10 * MIB * (not deleted)
