"""Errors of our own stay out of the user's cells, and can still be found."""

import pytest

from jupyter_gpumem.core import faults
from jupyter_gpumem.features.doctor import checks
from jupyter_gpumem.notebook import local
from tests.support import MIB

pytestmark = pytest.mark.faults("the private API has moved")


def moved(*_, **__):
    raise AttributeError("the private API has moved")


def test_a_private_api_that_has_moved_is_in_doctors_findings(notebook, monkeypatch):
    monkeypatch.setattr(notebook.adapter, "blocks", moved)
    notebook.run("x = [take(1) for _ in range(64)]")
    assert ("unreachable", 64) in notebook.parts().values()
    [finding] = checks._faults(local.monitor().snapshot())
    assert "AttributeError: the private API has moved (test_faults.py:" in finding.message
    del notebook.names["x"]
    assert notebook.gpu.allocated == 0  # the error's frames are not kept


def test_a_fault_of_the_monitor_does_not_fail_a_measured_cell(notebook, monkeypatch):
    monkeypatch.setattr(local.monitor(), "snapshot", moved)
    notebook.run("%%gpumem\nwith gm.measure() as m: x = take(64)")
    [device] = notebook.names["m"].devices
    assert (device.change, device.driver_change) == (64 * MIB, None)
    assert len(faults.latest()) == 1


def test_a_fault_of_the_hint_leaves_the_users_error_alone(notebook, monkeypatch):
    monkeypatch.setattr(local.monitor(), "snapshot", moved)
    assert "AttributeError" not in notebook.run("take(9000)", fails=True)
    assert len(faults.latest()) == 1


def test_only_the_latest_faults_are_kept(notebook):
    for number in range(100):
        with faults.contained(f"activity {number}"):
            moved()
    assert [text.partition(":")[0] for text in faults.latest()] == [
        f"activity {number}" for number in range(80, 100)
    ]
