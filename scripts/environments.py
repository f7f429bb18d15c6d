"""One cached virtual environment for each framework or old release that the tests need.

    python scripts/environments.py [NAME ...]

Each has ipykernel and this package's dependencies, but not the package itself.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

_COMMON = ["ipykernel", "anywidget", "ipywidgets", "nvidia-ml-py", "psutil"]
_TRAINERS = ["accelerate", "lightning", "matplotlib", "pandas", "peft", "transformers"]
ENVIRONMENTS = {
    "torch": ["torch==2.14.1", "distributed", "joblib", "pytest", "requests", *_TRAINERS],
    "tensorflow": ["tensorflow"],
    "jax": ["jax", "jax-cuda13-plugin", "jax-cuda13-pjrt"],
    "cupy": ["cupy-cuda13x"],
    "paddle": ["paddlepaddle-gpu", "setuptools"],
    "qt": ["PySide6-Essentials"],
    "xeus": ["xeus-python"],
    "oldest-server": ["jupyter_server==2.4.0"],
}
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jupyter-gpumem", "envs")


def ready(name: str, requirements: list[str] | None = None) -> Path | None:
    """The environment's interpreter, if it has been set up with these requirements."""
    stamp = _CACHE / name / "requirements.txt"
    wanted = (requirements or ENVIRONMENTS[name]) + _COMMON
    matches = stamp.exists() and stamp.read_text().split() == wanted
    return _CACHE / name / "bin" / "python" if matches else None


def prepare(name: str, requirements: list[str] | None = None) -> Path:
    folder, wanted = _CACHE / name, (requirements or ENVIRONMENTS[name]) + _COMMON
    python = folder / "bin" / "python"
    if not ready(name, requirements):
        print(f"Setting up {name} in {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        (folder / "requirements.txt").write_text("\n".join(wanted))
    return python


if __name__ == "__main__":
    for each in sys.argv[1:] or ENVIRONMENTS:
        prepare(each)
