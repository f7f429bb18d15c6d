"""What `limit --children` adds to the start of a Python process that uses no GPU.

`python -c pass` takes turns in the two environments. The figure is the difference of the medians.
"""

import os
import statistics
import subprocess
import sys
import time

from benchmarks.common import row
from jupyter_gpumem.core.sizes import parse_limit
from jupyter_gpumem.features.limit import children

ROUNDS, TARGET_MS = 100, 10


def milliseconds(env: dict[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=env, check=True)
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    plain = dict(os.environ)
    children.export(parse_limit("1GB"))
    turns = [(milliseconds(dict(os.environ)), milliseconds(plain)) for _ in range(ROUNDS)]
    ours, without = map(statistics.median, zip(*turns, strict=True))
    figure = f"{ours - without:.1f} ms more (plain {without:.1f} ms)"
    target = f"at most {TARGET_MS} ms"
    row("Starting a capped child", figure, "", target, met=ours - without <= TARGET_MS)


if __name__ == "__main__":
    main()
