"""The parts of `fit` that need no framework: copies, the allocator's model and the search."""

import collections
import functools
import gc
import os
import sys
import types

import pytest

from jupyter_gpumem.core.blueprint import Blueprint
from jupyter_gpumem.core.quarantine import quarantined
from jupyter_gpumem.core.stand_ins import CannotReplayError
from jupyter_gpumem.features.fit import sizing
from jupyter_gpumem.frameworks.torch.replay.allocator import Allocator
from jupyter_gpumem.frameworks.torch.replay.traces import Trace
from tests.support import MIB

SOURCE = """
import abc, collections, dataclasses, functools
calls, Pair = [], collections.namedtuple("Pair", "a b")
class Base(abc.ABC):
    made = 0
    def run(self): calls.append("base"); Base.made += 1
@dataclasses.dataclass
class Child(Base):
    items: dict = dataclasses.field(default_factory=dict)
    def run(self): super().run(); self.items["n"] = count(); return isinstance(self, Base)
    @property
    def size(self): return len(calls)
    def __getstate__(self): raise AssertionError("the user's code ran")
def counter():
    n = 0
    def count(): nonlocal n; n += 1; return n
    return count
count, child = counter(), Child()
child.me, child.pair, child.bound = child, Pair([1], 2), functools.partial(child.run)
"""


def copy_of(value, module):
    plan = Blueprint(value, lambda _: None, lambda name: name == module.__name__)
    return plan.build(lambda _: None)[0]


@pytest.fixture
def module(monkeypatch):
    made = types.ModuleType("users_own")
    monkeypatch.setitem(sys.modules, made.__name__, made)
    exec(SOURCE, vars(made))
    return made


def test_no_collection_spends_the_time_for_a_description(module):
    collecting = set()
    Blueprint(module.Child(), lambda _: collecting.add(gc.isenabled()), lambda _: False)
    assert (collecting, gc.isenabled()) == ({False}, True)


def test_a_copy_has_its_own_globals_classes_and_closures(module):
    child = copy_of(module.child, module)
    assert child.bound() is child.run() is True
    assert (child.me, child.items, child.size, child.made) == (child, {"n": 2}, 2, 2)
    assert child.pair == ([1], 2)
    assert child.pair.a is not module.child.pair.a
    assert (module.calls, module.Base.made, module.child.items, module.count()) == ([], 0, {}, 1)


def test_a_copy_writes_to_no_file_and_refuses_what_it_lacks(module, tmp_path):
    with (tmp_path / "log").open("w") as log:
        table = collections.defaultdict(list, log=log, rows=[0] * 5000, stream=(n for n in [1]))
        copy = copy_of(table, module)
        print("text", file=copy["log"], flush=True)
    assert (tmp_path / "log").read_text() == ""
    assert (len(copy["rows"]), copy["new"]) == (5000, [])
    for use in (lambda: copy["rows"][0], functools.partial(next, copy["stream"])):
        with pytest.raises(CannotReplayError, match="cannot be copied"):
            use()


def test_quarantine_lets_code_read_and_not_write(tmp_path):
    (path := tmp_path / "kept").write_text("kept")
    for change in (path.unlink, lambda: path.write_text(""), lambda: os.system("true")):
        with quarantined(), pytest.raises(CannotReplayError):
            change()
    with quarantined():
        assert path.read_text() == "kept"
    path.unlink()


def test_a_hole_between_live_blocks_is_no_room():
    allocator = Allocator([], 100 * MIB)
    allocator.free(allocator.allocate(100 * MIB))
    first, pin = allocator.allocate(48 * MIB), allocator.allocate(4 * MIB)
    allocator.free(first)
    assert allocator.allocate(60 * MIB) is None
    allocator.free(pin)
    assert allocator.allocate(60 * MIB).size == 60 * MIB


def test_a_result_that_grows_with_each_pass_is_extended_to_the_last():
    trace = Trace(1, [12 * MIB, 14 * MIB, 16 * MIB], [[0], [1, ~0], [2, ~1]], remaining=10)
    allocator = Allocator([], 1000 * MIB)
    assert trace.run(allocator, ())
    assert (allocator.peak, allocator.allocated) == ((34 + 36) * MIB, 36 * MIB)


def test_a_little_more_in_a_later_pass_can_cost_a_whole_segment():
    def fits(extra):
        trace = Trace(1, [600 * MIB] * 2, [[0, ~0], [1, ~1]], extra=extra)
        return trace.run(Allocator([], 1000 * MIB), ())

    assert fits(0)
    assert not fits(16 * MIB)


def test_the_search_steps_over_a_batch_that_fails_below_one_that_fits():
    trial = types.SimpleNamespace(available=1000, margin=0.1, refine=lambda _: False)
    trial.peak = lambda batch: 10 * batch
    trial.fits = lambda batch, carefully=False: batch <= 96 and batch not in (64, 87)
    assert sizing.maximum(trial, 128) == 96
    assert sizing.recommended(trial, 96) == 85


@pytest.mark.parametrize(
    ("batch", "most", "parts"), [(64, 12, (8, 8)), (96, 36, (32, 3)), (97, 30, (25, 4))]
)
def test_a_batch_is_split_exactly_where_it_can_be(batch, most, parts):
    assert sizing.split(batch, most) == parts
