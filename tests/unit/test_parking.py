"""The parts of parking that need no tensor."""

import ast
import ctypes
import mmap

import pytest
from IPython.core.inputtransformer2 import TransformerManager

import jupyter_gpumem as gm
from jupyter_gpumem.core import progress
from jupyter_gpumem.features.park import gate, ram
from tests.support import GIB

STAY = [
    "# a comment",
    "%gpumem why\n%gpumem free big",
    "%load_ext jupyter_gpumem",
    "!nvidia-smi",
    "import jupyter_gpumem as tool\ntool.why()",
    "print(gm.why().devices)",
    "result = park()",
    "%gpumem unpark --wait\ntrain()",
    "gm.unpark(wait=True)\ntrain()",
]
RETURN = [
    "pass",
    "x = 1",
    "%gpumem why\ntrain()",
    "train()\n%gpumem unpark",
    "%%gpumem\ntrain()",
    "%time train()",
    "!echo {loss}",
    "gm.limit(size)",
    "with gm.measure(): train()",
]


@pytest.mark.parametrize("cell", STAY + RETURN)
def test_which_cells_unpark(cell):
    tree = ast.parse(TransformerManager().transform_cell(cell))
    assert gate.needs_tensors(tree, {"gm": gm, "park": gm.park}) == (cell in RETURN)


VERSION_2 = {
    "memory.max": 8 * GIB,
    "memory.current": 7 * GIB,
    "memory.stat": f"inactive_file {GIB}",
}
VERSION_1 = {
    "memory.limit_in_bytes": 8 * GIB,
    "memory.usage_in_bytes": 7 * GIB,
    "memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
}


@pytest.mark.parametrize(
    ("group", "folder", "files", "expected"),
    [
        ("0::/", "", VERSION_2, 2),
        ("0::/users/me", "users", VERSION_2, 2),
        ("0::/", "", VERSION_2 | {"memory.max": "max"}, 64),
        ("5:cpu,cpuacct:/x\n4:memory:/docker/abc", "memory", VERSION_1, 2),
        ("4:memory:/", "memory", VERSION_1 | {"memory.limit_in_bytes": 1 << 62}, 64),
    ],
)
def test_a_containers_limit_counts(tmp_path, group, folder, files, expected):
    tree = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}
    tree |= {
        "proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {64 << 20} kB",
        "proc/self/cgroup": group,
    }
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    size, where = ram.available(tmp_path)
    assert (size, "container" in where) == (expected * GIB, expected == 2)


def test_an_arena_gives_back_only_whole_pages_that_nothing_needs():
    page = mmap.PAGESIZE
    arena = ram.Arena(6 * page)
    ctypes.memset(arena.address, 1, 6 * page)
    arena.keep_only([(arena.address + page - 1, 2), (arena.address + 4 * page, page)])
    assert list(ctypes.string_at(arena.address, 6 * page)[::page]) == [1, 1, 0, 0, 1, 0]


def test_progress_is_one_line_that_goes_away(capsys):
    line = progress.Progress()
    with line.shown(in_cell=True):
        assert not line.is_due()
        line.say("Parking: 10 GiB")
        line.say("Parking")
    assert line.text is None
    assert capsys.readouterr().out.split("\r") == [
        "",
        "Parking: 10 GiB",
        "Parking" + 8 * " ",
        15 * " ",
        "",
    ]
