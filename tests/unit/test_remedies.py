"""A remedy changes only the GPU memory that it names, in the object that it was made for."""

import collections
import random
import re
import threading

import pytest

import jupyter_gpumem as gm
from jupyter_gpumem.memory import elsewhere
from jupyter_gpumem.memory.hooks import Stores
from jupyter_gpumem.notebook import local
from tests.support import MIB
from tests.unit import toy


def remedy(label, name=None):
    [device] = local.run("why", name=name)["devices"]
    [part] = (each for each in device["parts"] if each["label"] == label)
    return part


def press(part):
    return local.run("free", **part["button"]["body"])


@pytest.mark.parametrize(
    ("cell", "focus", "label", "line"),
    [
        ("L = [take(10), take(20), 'text']", "L", "L[0]", "L[0]"),
        ("L = [take(10), take(20)]", "L[1]", "L[1]", "L[1]"),
        ("L = [take(10), take(20)]; x = L[0]", "L", "L[0]", "L[0] x"),
        ("L = [[take(10), take(20)], take(30)]", "L[0]", "L[0][1]", "L[0][1]"),
        ("D = {'a b': take(10), 'c': take(20)}", "D", "D['a b']", "D['a b']"),
        ("T = (take(10), take(20))", "T", "T[0]", "T"),
        ("T = ([take(10)], take(20))", "T", "T[0][...]", "T[0][...]"),
    ],
)
def test_the_remedy_for_an_item_spares_its_neighbours(notebook, cell, focus, label, line):
    notebook.run(cell)
    part = remedy(label, focus)
    assert part["remedy"] == f"%gpumem free {line}"
    assert notebook.freed_by(part["remedy"]) == (30 if line == "T" else part["bytes"] // MIB)


def test_a_line_for_a_list_item_is_refused_once_the_items_have_moved_up(notebook):
    notebook.run("L = [take(10), take(20), take(30)]\n%gpumem why L\n%gpumem free L[0]")
    assert "listed as L[1] is now L[0]" in notebook.run("%gpumem free L[1]", fails=True)
    assert [each.size // MIB for each in notebook.names["L"]] == [20, 30]


@pytest.mark.parametrize(
    "change",
    [
        "old = feats; feats = [take(5)]",
        "old = list(feats); del feats; feats = [take(5)]",  # the new list gets the old one's id
        "del feats; feats = [take(5)]",
    ],
)
def test_a_button_is_refused_once_its_name_means_another_object(notebook, change):
    notebook.run("feats = [take(10), take(10)]")
    part = remedy("feats[...]")
    notebook.run(change)
    with pytest.raises(ValueError, match="feats has changed since this advice was given"):
        press(part)
    assert len(notebook.names["feats"]) == 1


def test_a_button_still_works_when_its_list_has_grown(notebook):
    notebook.run("feats = [take(10)]")
    part = remedy("feats[...]")
    notebook.run("feats.append(take(10))")
    notebook.run("%gpumem why")
    assert press(part)["freed"] == 20 * MIB


def test_a_button_for_an_output_spares_later_outputs_and_errors(notebook):
    first = notebook.shell.execution_count
    notebook.run("take(10)")
    part = remedy(f"Out[{first}]")
    notebook.run("take(20)")
    notebook.run("(lambda local: 1 / 0)(take(40))", fails=True)
    release = press(part)
    assert release["freed"] == 10 * MIB
    assert [each["bytes"] // MIB for each in release["kept"]] == [40, 20]


def test_a_modules_attribute_without_gpu_memory_is_refused(notebook):
    notebook.run("import email.utils, json; x = take(10)")
    for path in ("email.utils", "json.loads", "json.__all__[...]", "json.decoder.BACKSLASH['n']"):
        text = notebook.run(f"%gpumem free x {path}", fails=True)
        assert "nothing was changed" in text
    notebook.run("email.utils, json.loads('\"\\\\n\"'), x")


@pytest.mark.parametrize("path", ["config", "config[...]", "run.name", "mixed['names']", "json"])
def test_the_users_data_without_gpu_memory_is_left_alone(notebook, path):
    notebook.run(
        "import json, types\n"
        "config = {'lr': 0.1, 'layers': [1, 2]}\n"
        "run = types.SimpleNamespace(name='first', buffer=take(10))\n"
        "mixed = {'names': ['a'], 'feats': take(10)}"
    )
    assert "alone, since it holds no GPU memory" in notebook.run(f"%gpumem free {path}")
    notebook.run("assert config['layers'] and run.name and mixed['names'] and json")


def test_a_variable_whose_memory_cannot_be_seen_is_still_deleted(notebook):
    notebook.run("import sqlite3; session = sqlite3.connect(':memory:'); session.close()")
    assert "Deleted session." in notebook.run("%gpumem free session")
    assert "session" not in notebook.names


def test_looking_leaves_a_functions_locals_whole(notebook):
    notebook.names.update(begun=threading.Event(), done=threading.Event())
    notebook.run(
        "def work(lr, look):\n"
        "    config = locals()\n"
        "    batch = take(10)\n"
        "    look()\n"
        "    seen.append(dict(config))\n"
        "import threading\n"
        "seen, pause = [], lambda: (begun.set(), done.wait())\n"
        "thread = threading.Thread(target=work, args=(1, pause)); thread.start(); begun.wait()\n"
        "work(2, gm.why)\n"
        "done.set(); thread.join()"
    )
    assert [(each["lr"], list(each)) for each in notebook.names["seen"]] == [
        (2, ["lr", "look"]),
        (1, ["lr", "look"]),
    ]


def test_the_locals_of_a_failed_function_are_read_and_its_own_dictionary_stays():
    def work(lr):
        seen.append(locals())
        seen[0]["lr"] = 2
        model = "trained"
        raise ValueError(model)

    seen = []
    with pytest.raises(ValueError, match="trained") as caught:
        work(1)
    names = elsewhere.named_locals(caught.tb.tb_next.tb_frame)
    assert (names["lr"], names["model"]) == (1, "trained")
    assert (seen[0]["lr"], "model" in seen[0]) == (2, False)


@pytest.mark.faults("finding the memory of a Toy array")
def test_memory_that_cannot_be_inspected_is_labelled_so_and_gets_no_remedy(notebook):
    notebook.run("odd, plain = take(10), take(20); odd.size = None; del odd.size")
    assert notebook.parts()["plain"] == ("variable", 20)
    part = remedy("could not be inspected")
    assert (part["bytes"], part["remedy"], part["button"]) == (10 * MIB, "", None)
    assert "%gpumem doctor" in part["detail"]


HOOKS = {
    "a closure": """
def make(name, wanted, seen, config):
    def hook(module, given, output):
        seen[name] = seen.get(name, 0) + 1
        if name in wanted:
            store[name] = config['mask'] and output
    return hook
store, wanted, seen, config = {'mask': take(1)}, ['fc'], {}, {'mask': take(1)}
hook = make('fc', wanted, seen, config)
def rest(): return store.keys() == {'mask'} and wanted and seen == {'fc': 1} and config
""",
    "a method": """
class Recorder:
    def __init__(self): self.names, self.by_name, self.steering = ['fc'], {}, [take(1)]
    def keep(self, output): self.by_name.setdefault(self.names[0], []).append(output)
    def __call__(self, module, given, output):
        self.last = self.steering and output
        self.keep(output)
hook = Recorder()
def rest(): return hook.names and hook.steering and hook.by_name == {'fc': []} and not hook.last
""",
    "a partial": """
import functools
def keep(into, masks, module, given, output):
    rows = into['rows']
    rows += [output, 'a note']
log, masks = {'rows': [], 'title': 'x'}, [take(1)]
hook = functools.partial(keep, log, masks)
def rest(): return masks and log == {'rows': ['a note'], 'title': 'x'}
""",
    "a lambda": """
kept, masks = [], [take(1)]
hook = lambda module, given, output, masks=masks: kept.append((len(masks), output))
def rest(): return masks and kept == [(1, None)]
""",
    "a nonlocal": """
def make(mask):
    last = None
    def hook(module, given, output):
        nonlocal last
        last = mask and output
    return hook, lambda: mask and last is None
hook, rest = make(take(1))
""",
}


@pytest.mark.parametrize("cell", HOOKS.values(), ids=HOOKS)
def test_a_hook_loses_what_it_stored_on_the_gpu_and_nothing_that_it_reads(notebook, cell):
    notebook.run(cell)
    before = notebook.gpu.allocated
    notebook.run("hook(None, None, take(10))")
    Stores([notebook.names["hook"]]).clear(lambda item: bool(arrays_in(item)))
    assert notebook.gpu.allocated == before
    assert notebook.names["rest"]()


def members(value):
    if isinstance(value, dict):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, (list, tuple, collections.deque)):
        return {f"[{n}]": item for n, item in enumerate(value)}
    is_box = type(value).__name__ == "Box"
    return {f".{name}": item for name, item in vars(value).items()} if is_box else {}


def arrays_in(value):
    own = [value] if isinstance(value, toy.Array) else []
    return own + [array for each in members(value).values() for array in arrays_in(each)]


def random_namespace(notebook, chance):
    made, box = [], notebook.names["Box"]

    def value(depth):
        kind = chance.choice(["gpu", "gpu", "text", "alias"] + ["nest"] * 3 * depth)
        if kind == "alias" and made:
            return chance.choice(made)
        if kind != "nest":
            is_text = kind == "text"
            made.append(f"text {len(made)}" if is_text else notebook.gpu.take(chance.randint(2, 9)))
            return made[-1]
        items = [value(depth - 1) for _ in range(chance.randint(1, 3))]
        named = dict(zip("abc", items, strict=False))
        keyed = dict(zip(["a", "b c", 3], items, strict=False))
        made.append(
            chance.choice([items, tuple(items), collections.deque(items), keyed, box(**named)])
        )
        return made[-1]

    return {f"v{n}": value(chance.randint(0, 3)) for n in range(4)}


def described(value, lost_places, emptied):
    """A value as plain data, less the places that a remedy says it loses."""
    if isinstance(value, toy.Array):
        return id(value.storage)
    if isinstance(value, str):
        return value
    kept = {
        suffix: described(item, lost_places, emptied)
        for suffix, item in members(value).items()
        if id(value) not in emptied and (id(value), suffix) not in lost_places
    }
    is_numbered = isinstance(value, (list, tuple, collections.deque))
    return list(kept.values()) if is_numbered else kept


@pytest.mark.parametrize("seed", range(3))
def test_each_remedy_of_why_leaves_all_but_its_announced_loss(notebook, seed):
    notebook.run("class Box:\n    def __init__(self, **items): vars(self).update(items)")
    names, tried = notebook.names, 0
    for case in range(100 * seed, 100 * seed + 15):
        chance = random.Random(case)
        names.update(random_namespace(notebook, chance))
        variables = [f"v{n}" for n in range(4)]
        focus = chance.choice([None, *variables])
        parts = [p for d in gm.why(focus).devices for p in d.parts if p.kind == "variable"]
        if not parts:
            continue
        part = chance.choice(parts)
        lost_names, lost_places, emptied = set(), set(), set()
        for loss in part.loses.split(", "):
            path = loss.removeprefix("the items of ")
            assert arrays_in(eval(path, names)), f"{path} has no GPU memory"
            if path != loss:
                emptied.add(id(eval(path, names)))
            elif step := re.fullmatch(r"(.+)(\.\w|\[[^[]+\])", path):
                lost_places.add((id(eval(step[1], names)), step[2]))
            else:
                lost_names.add(path)
        staying = [name for name in variables if name not in lost_names]
        expected = {name: described(names[name], lost_places, emptied) for name in staying}
        before = notebook.gpu.allocated
        notebook.run(part.remedy)
        assert {name: described(names[name], (), ()) for name in staying} == expected, case
        assert focus or before - notebook.gpu.allocated >= part.bytes, case
        tried += 1
    assert tried >= 8


@pytest.mark.parametrize(
    ("cell", "line", "left"),
    [
        ("L = [take(10), take(20), take(30)]; best = L[1]", "best L[1]", "len(L) == 2"),
        ("best = take(20); L = ['x', best, take(30)]", "best L[1]", "L[0] == 'x' and len(L) == 2"),
        ("best = take(20); L = [[take(9), best], take(30)]", "best L[0][1]", "len(L[0]) == 1"),
    ],
)
def test_the_remedy_for_a_variable_takes_only_its_item_from_a_list(notebook, cell, line, left):
    notebook.run(cell)
    assert remedy("best")["remedy"] == f"%gpumem free {line}"
    assert notebook.freed_by(f"%gpumem free {line}") == 20
    notebook.run(f"assert {left}")


def test_a_row_for_the_rest_of_a_dictionary_names_the_rows_that_go_with_it(notebook):
    notebook.run("grid = {(0.1, 32): take(64), 'best': take(40)}")
    assert remedy("grid[...]", "grid")["loses"] == "the items of grid (also grid['best'])"


def test_a_hooks_record_keeps_what_is_not_on_the_gpu():
    log, on_gpu = [], object()

    def hook(record):
        log.append(record)

    def holds(item):
        inside = item.values() if type(item) is dict else item if type(item) is tuple else ()
        return item is on_gpu or any(map(holds, inside))

    batch = {"step": 0, "out": on_gpu}
    for record in (batch, ("fc1", on_gpu), (on_gpu, on_gpu), on_gpu, "text"):
        hook(record)
    Stores([hook]).clear(holds)
    assert log == [{"step": 0}, ("fc1", None), "text"]
    assert batch == {"step": 0, "out": on_gpu}
