"""What each installed framework was built for, and whether it can allocate. None is imported."""

from __future__ import annotations

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from .kernel import frameworks


class Build(NamedTuple):
    gpu: bool
    cuda: str | None = None  # the version that it was built for, where it says


class Framework(NamedTuple):
    title: str
    package: str
    install: str
    allocate: str


FRAMEWORKS = (
    Framework(
        "PyTorch",
        "torch",
        "the CUDA build of torch",
        "import torch; torch.empty(1024, device='cuda')",
    ),
    Framework(
        "TensorFlow",
        "tensorflow",
        "tensorflow[and-cuda]",
        "import tensorflow as tf\n"
        "assert tf.config.list_physical_devices('GPU'), 'it finds no GPU'\n"
        "with tf.device('GPU:0'): tf.fill([1024], 1.0)",
    ),
    Framework(
        "JAX",
        "jax",
        "jax[cuda12] or jax[cuda13]",
        "import jax, numpy; jax.device_put(numpy.zeros(1024, 'f'), jax.devices('gpu')[0])",
    ),
    Framework(
        "Paddle",
        "paddle",
        "paddlepaddle-gpu",
        "import paddle; paddle.set_device('gpu'); paddle.empty([1024])",
    ),
    Framework("CuPy", "cupy", "cupy-cuda12x or cupy-cuda13x", "import cupy; cupy.empty(1024)"),
)


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def build_of(package: str, distributions: Collection[str]) -> Build | None:
    """From the files and names that a framework installs. None if it is not installed."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a stand-in in sys.modules
        return None
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent

    def setting(file: str, pattern: str) -> str | None:
        match = re.search(pattern, read(folder / file), re.MULTILINE)
        return match[1] if match else None

    if package == "torch":
        cuda = setting("version.py", r"^cuda\b.*= '([\d.]+)'")
    elif package == "paddle":
        cuda = setting("version/__init__.py", r"^cuda_version *= '([\d.]+)'")
    elif package == "tensorflow":
        file = "python/platform/build_info.py"
        gpu = setting(file, r"'is_cuda_build'[,:] (True)")
        cuda = setting(file, r"'cuda_version'[,:] '(\d+\.[\d.]+)'")
        if cuda is None and package in distributions:  # recent wheels say it only in their extra
            needs = re.search(r"nvidia-[\w-]+-cu(\d\d)", " ".join(metadata.requires(package) or ()))
            cuda = needs[1] if needs else None
        return Build(bool(gpu), cuda)
    else:
        named = (re.match(rf"{package}-cuda(\d\d)", name) for name in distributions)
        cuda = min((match[1] for match in named if match), default=None)
    return Build(bool(cuda) or package == "cupy", cuda)


def failure_to_allocate(framework: Framework) -> str | None:
    """Allocate once, in a subprocess that takes no more memory than it needs."""
    try:
        child = subprocess.run(
            [sys.executable, "-c", framework.allocate],
            env=os.environ | frameworks.growth_environment(frameworks.create()),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=180,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return "it did not finish in 3 minutes"
    if child.returncode == 0:
        return None
    lines = child.stderr.strip().splitlines() or [f"exit status {child.returncode}"]
    return next((line for line in reversed(lines) if re.match(r"[\w.]+Error\b", line)), lines[-1])
