"""The TypeScript types against the JSON that a real server sends."""

import json
import subprocess
import typing

from jupyter_gpumem.core.messages import PartKind
from jupyter_gpumem.monitor.snapshot import HolderKind, HolderState, Source
from tests.machine.scenes import Place
from tests.server.helpers import allocation, busy, confirmed
from tests.support import ROOT, wait_for

FRONT_END = ROOT / "labextension"
TYPES = FRONT_END / "src" / "types"
UNIONS = {
    "Holder['kind']": typing.get_args(HolderKind),
    "NonNullable<Holder['state']>": typing.get_args(HolderState),
    "Use['source']": typing.get_args(Source),
    "Part['kind']": typing.get_args(PartKind),
}


def test_the_types_have_exactly_the_keys_and_values_that_are_sent(machine, server, tmp_path):
    Place(machine).killed_job()
    kernel = server.open("a.ipynb")
    kernel.run(allocation(100))
    holder = server.holder("a.ipynb")
    bodies = [
        ("why", {}),
        ("history", {}),
        ("free", {}),
        ("limit", {"limit": "0.5"}),
        ("limit", {"limit": "x"}),
    ]
    answers = [server.act(holder, *each).json() for each in bodies]
    with busy(server, kernel, "a.ipynb"):
        answers.append(server.act(holder, "free").json())
    wait_for(lambda: server.holder("a.ipynb")["deferred"]["status"] == "done")
    snapshots = [server.snapshot()]
    answers.append(server.act(holder, "stop", confirmed(holder)).json())
    machine.set(lost=0)
    snapshots.append(server.snapshot())

    # In an object literal, TypeScript rejects a key too many as well as one too few.
    lines = [
        f"import type {{ Answer, Holder, Part, Snapshot, Use }} from '{TYPES}';",
        f"({json.dumps(snapshots, indent=1)}) satisfies Snapshot[];",
        f"({json.dumps(answers, indent=1)}) satisfies Answer[];",
        *(
            f"({json.dumps(dict.fromkeys(values))}) satisfies Record<{union}, null>;"
            for union, values in UNIONS.items()
        ),
    ]
    (tmp_path / "sent.ts").write_text("\n".join(lines))
    tsc = [FRONT_END / "node_modules" / ".bin" / "tsc", "--noEmit", "--strict", "sent.ts"]
    done = subprocess.run(tsc, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
