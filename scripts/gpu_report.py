"""Run the probe and the GPU tests with this interpreter, and write one short report.

It installs nothing, uses no network, and stops in under ten minutes. The GPU should be otherwise
idle. Arguments go on to pytest. Under `gpusim run`, the report says that it is simulated.
"""

from __future__ import annotations

import collections
import contextlib
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
REPORT = Path(os.environ.get("GPUMEM_REPORT") or ROOT / "build" / "gpu-report.txt")
_NEEDED = ("nvidia-ml-py", "psutil", "ipykernel", "anywidget", "pytest", "requests")
_FRAMEWORKS = ("torch", "tensorflow", "jax", "cupy", "paddlepaddle")
# In order of importance, since time may run out.
_TESTS = (
    "tests/machine/test_real_driver.py",
    "tests/frameworks/test_contract.py",
    "tests/frameworks/test_park.py",
    "tests/frameworks/test_park_card.py",
    "tests/fit/test_fit.py",
    "tests/frameworks/test_limit_matrix.py",
    "tests/frameworks/test_cupy_paddle.py",
    "tests/frameworks",
)
_PROBE_SECONDS, _ALL_SECONDS = 180, 540


def _run(arguments: list[str], seconds: float) -> tuple[str, bool]:
    """A Python command's output, and whether it ended in time. An interrupt lets it tidy up."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "GPUMEM_REAL_GPU": "1", "CI": ""}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=env, stdout=output, stderr=output
        )
        try:
            in_time = child.wait(seconds) is not None
        except subprocess.TimeoutExpired:
            in_time = False
            child.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(20)
            child.kill()
        output.seek(0)
        return output.read().strip(), in_time


def _test(seconds: float) -> tuple[list[str], bool]:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        options = [
            "-m",
            "gpu",
            "-W",
            "default",
            "-q",
            f"--junitxml={results}",
            "-o",
            "junit_family=xunit1",
            *sys.argv[1:],
        ]
        output, in_time = _run(["-m", "pytest", *_TESTS, *options], seconds)
        if not results.exists():
            return ["pytest did not run:", *output.splitlines()[-10:]], False
        cases = [each for each in ElementTree.parse(results).iter("testcase") if each.get("name")]
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    failures = []
    for case in cases:
        file = case.get("classname", "").rpartition(".")[2]
        outcome = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        word = "passed" if outcome is None else "skipped" if outcome.tag == "skipped" else "failed"
        counts[file][word] += 1
        if outcome is not None and word == "failed":
            reason = " ".join(outcome.get("message", "").split())[:200]
            failures.append(f"FAILED {file} {case.get('name')}: {reason}")
    lines = [
        f"{file}: " + ", ".join(f"{count} {word}" for word, count in sorted(each.items()))
        for file, each in counts.items()
    ]
    lines += (str(each.get("value")) for case in cases for each in case.iter("property"))
    lines += failures[:15] + ([] if in_time else ["Time ran out, so the rest did not run."])
    return lines, not failures and any(each["passed"] for each in counts.values())


def main() -> int:
    start = time.monotonic()
    installed = {(each.name or "").lower(): each.version for each in metadata.distributions()}
    shown = [name for name in installed if name in _NEEDED or name.split("-")[0] in _FRAMEWORKS]
    lines = [
        "jupyter_gpumem on " + ("a SIMULATED GPU" if "GPUSIM_DIR" in os.environ else "hardware"),
        ", ".join(
            [f"Python {platform.python_version()}", *(f"{n} {installed[n]}" for n in sorted(shown))]
        ),
    ]
    print("Running the probe, and then the tests. This takes up to ten minutes.", flush=True)
    probe, _ = _run([str(ROOT / "tests" / "gpusim" / "probe.py")], _PROBE_SECONDS)
    if missing := [name for name in _NEEDED if name not in installed]:
        tests, passed = [f"Not run. They need: pip install {' '.join(missing)}"], False
    else:
        tests, passed = _test(_ALL_SECONDS - (time.monotonic() - start))
    lines += [probe, "Tests", *(f"  {line}" for line in tests)]
    lines.append(f"It took {time.monotonic() - start:.0f} s.")
    REPORT.parent.mkdir(parents=True, exist_ok=True)
    REPORT.write_text("\n".join(lines) + "\n")
    print(REPORT.read_text(), f"This report is in {REPORT}.", sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
