"""One cached virtual environment for each framework or old release that the tests need.

    python -m scripts.environments [NAME ...]

Each has ipykernel and this package's dependencies, but not the package itself. A name such as
torch-2.9.1 gives any other release of PyTorch.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

_COMMON = ["ipykernel", "anywidget", "ipywidgets", "nvidia-ml-py", "psutil"]
_TRAINERS = ["accelerate", "lightning", "matplotlib", "pandas", "peft", "transformers"]
_COLAB = ["ipython==7.34.0", "ipywidgets==7.7.1", "ipykernel==6.17.1"]
ENVIRONMENTS = {
    "torch": ["torch==2.14.1", "distributed", "joblib", "pytest", "requests", *_TRAINERS],
    "tensorflow": ["tensorflow"],
    "jax": ["jax", "jax-cuda13-plugin", "jax-cuda13-pjrt"],
    "cupy": ["cupy-cuda13x"],
    "paddle": ["paddlepaddle-gpu", "setuptools"],
    "qt": ["PySide6-Essentials"],
    "xeus": ["xeus-python"],
    "oldest-server": ["jupyter_server==2.4.0"],
    "colab": [*_COLAB, "jupyterlab_widgets<2", "hypothesis", "pytest-timeout", "requests"],
}
_PYTHONS = {"colab": "3.10"}  # the oldest that the package supports
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jupyter-gpumem", "envs")
_UV = [sys.executable, "-m", "uv", "--quiet"]


def torch_releases() -> list[str]:
    """The environments of the contract suite: the oldest supported release, Colab's and ours."""
    chosen = os.environ.get("GPUMEM_TORCH", "").split()
    return [f"torch-{release}" for release in chosen] or ["torch-2.4.1", "torch-2.11.0", "torch"]


def _requirements(name: str) -> list[str]:
    if name.startswith("torch-"):
        return [name.replace("-", "==", 1), "numpy"]
    return ENVIRONMENTS[name]


def ready(name: str, requirements: list[str] | None = None) -> Path | None:
    """The environment's interpreter, if it has been set up with these requirements."""
    stamp = _CACHE / name / "requirements.txt"
    wanted = (requirements or _requirements(name)) + _COMMON
    matches = stamp.exists() and stamp.read_text().split() == wanted
    return _CACHE / name / "bin" / "python" if matches else None


def _create(folder: Path, version: str | None) -> None:
    if version is None:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    elif shutil.which(f"python{version}"):
        env = os.environ | {"PYENV_VERSION": version}  # in case that is pyenv's shim
        subprocess.run([f"python{version}", "-m", "venv", folder], check=True, env=env)
    elif shutil.which("micromamba"):
        options = ["--yes", "--prefix", str(folder), "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, f"python={version}"], check=True)
    else:
        sys.exit(f"{folder.name} needs python{version} or micromamba on the PATH")


def prepare(name: str, requirements: list[str] | None = None) -> Path:
    folder, wanted = _CACHE / name, (requirements or _requirements(name)) + _COMMON
    python = folder / "bin" / "python"
    if not ready(name, requirements):
        print(f"Setting up {name} in {folder}", flush=True)
        _create(folder, _PYTHONS.get(name))
        # Compiled now, since the tests start hundreds of kernels, some under other accounts.
        options = ["--compile-bytecode", "--python", str(python)]
        subprocess.run([*_UV, "pip", "install", *options, *wanted], check=True)
        (folder / "requirements.txt").write_text("\n".join(wanted))
    return python


if __name__ == "__main__":
    for name in sys.argv[1:] or dict.fromkeys([*torch_releases(), *ENVIRONMENTS]):
        prepare(name)
