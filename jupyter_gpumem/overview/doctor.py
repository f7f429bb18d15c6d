"""Checking the chain from the driver to the panel. No framework is imported here."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from ..machine import system
from ..machine.readings import DriverReading
from ..machine.snapshot import Snapshot
from .monitor import Monitor
from .text import printable

OK, NOTE, PROBLEM = "ok", "note", "problem"


class Finding(NamedTuple):
    level: str
    subject: str
    message: str
    fix: str = ""


class _Build(NamedTuple):
    gpu: bool
    cuda: str | None = None  # the version that it was built for, where it says


class _Framework(NamedTuple):
    title: str
    package: str
    install: str
    allocate: str


_FRAMEWORKS = (
    _Framework(
        "PyTorch",
        "torch",
        "the CUDA build of torch",
        "import torch; torch.empty(1024, device='cuda')",
    ),
    _Framework(
        "TensorFlow",
        "tensorflow",
        "tensorflow[and-cuda]",
        "import tensorflow as tf; assert tf.config.list_physical_devices('GPU'), 'it finds no GPU'\n"
        "with tf.device('GPU:0'): tf.fill([1024], 1.0)",
    ),
    _Framework(
        "JAX",
        "jax",
        "jax[cuda12] or jax[cuda13]",
        "import jax, numpy; jax.device_put(numpy.zeros(1024, 'f'), jax.devices('gpu')[0])",
    ),
    _Framework(
        "Paddle",
        "paddle",
        "paddlepaddle-gpu",
        "import paddle; paddle.set_device('gpu'); paddle.empty([1024])",
    ),
    _Framework("CuPy", "cupy", "cupy-cuda12x or cupy-cuda13x", "import cupy; cupy.empty(1024)"),
)


def diagnose(monitor: Monitor, *, allocate: bool = False) -> list[Finding]:
    snapshot = monitor.snapshot(thorough=True)
    reading, _ = monitor.reading()
    installed = {
        re.sub("[-_.]+", "-", (each.name or "").lower()): each.version
        for each in metadata.distributions()
    }
    return [
        _binding(installed),
        *_driver(reading, snapshot),
        *_visible_devices(reading),
        *_container(),
        *_frameworks(reading, installed, allocate=allocate),
        *_jupyter(),
    ]


def report(findings: list[Finding]) -> str:
    lines = []
    for finding in findings:
        lines.append(f"{finding.level:<8} {finding.subject}: {finding.message}")
        if finding.fix:
            lines.append(f"{'':<8} Fix: {finding.fix}")
    return "\n".join(map(printable, lines))


def _binding(installed: dict[str, str]) -> Finding:
    others = [name for name in ("pynvml", "nvidia-ml-py3") if name in installed]
    reinstall = "pip install --force-reinstall nvidia-ml-py"
    if others:
        message = f"{' and '.join(others)} can shadow NVIDIA's own binding"
        return Finding(PROBLEM, "pynvml", message, f"pip uninstall {' '.join(others)}; {reinstall}")
    if "nvidia-ml-py" not in installed:
        return Finding(PROBLEM, "pynvml", "nvidia-ml-py is not installed", reinstall)
    return Finding(OK, "pynvml", f"from nvidia-ml-py {installed['nvidia-ml-py']}")


def _driver(reading: DriverReading, snapshot: Snapshot) -> Iterator[Finding]:
    if reading.version:
        cuda = reading.cuda_version
        supports = f", for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}" if cuda else ""
        yield Finding(OK, "driver", f"the library loads; version {reading.version}{supports}")
    for problem in snapshot.problems:  # each message ends in its fix
        level = NOTE if problem.code in ("pids-not-ours", "no-sizes") else PROBLEM
        yield Finding(level, "driver", problem.message)
    for device in snapshot.devices:
        yield Finding(
            PROBLEM if device.error else OK, f"GPU {device.index}", device.error or device.name
        )


def _visible_devices(reading: DriverReading) -> Iterator[Finding]:
    name = "CUDA_VISIBLE_DEVICES"
    value = os.environ.get(name)
    if value is None:
        yield Finding(OK, name, "not set, so every GPU is visible")
        return
    words = [word.strip() for word in value.split(",")]
    numbers = {str(device.index) for device in reading.devices}
    uuids = [device.uuid or "" for device in reading.devices]
    bad = [
        word
        for word in words
        if word not in numbers and not (len(word) > 4 and any(u.startswith(word) for u in uuids))
    ]
    fix = "unset it, or list GPUs by the numbers or UUIDs of nvidia-smi -L"
    if words[0] in ("", "-1"):
        yield Finding(PROBLEM, name, f"{value!r} hides every GPU", fix)
    elif bad and reading.devices:
        yield Finding(PROBLEM, name, f"{bad[0]!r} is no GPU here, and ends the list", fix)
    elif len(set(words)) < len(words):
        yield Finding(PROBLEM, name, f"{value!r} names a GPU twice, which hides them all", fix)
    else:
        yield Finding(OK, name, value)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _container() -> Iterator[Finding]:
    devices = os.environ.get("NVIDIA_VISIBLE_DEVICES")
    abilities = set(os.environ.get("NVIDIA_DRIVER_CAPABILITIES", "all").split(","))
    if devices in ("", "none"):
        message = f"NVIDIA_VISIBLE_DEVICES={devices} asks for no GPU"
        yield Finding(PROBLEM, "container", message, "start it with --gpus all")
    if abilities.isdisjoint({"all", ""}) and (lacking := {"compute", "utility"} - abilities):
        message = f"NVIDIA_DRIVER_CAPABILITIES lacks {' and '.join(sorted(lacking))}"
        yield Finding(PROBLEM, "container", message, "start it with compute,utility")
    if not system.in_container():
        return
    yield Finding(NOTE, "container", "processes outside it show as unattributed memory")
    if (ram := _read(Path("/sys/fs/cgroup/memory.max")).strip()).isdigit():
        message = f"RAM is limited to {int(ram) >> 20} MiB; a kernel that exceeds it just dies"
        yield Finding(NOTE, "container", message, "raise the container's memory limit")


def _build(package: str, folder: Path, installed: dict[str, str]) -> _Build:
    """What a framework was built for, from the files and names that it installs."""

    def setting(file: str, pattern: str) -> str | None:
        match = re.search(pattern, _read(folder / file), re.MULTILINE)
        return match[1] if match else None

    if package == "torch":
        cuda = setting("version.py", r"^cuda\b.*= '([\d.]+)'")
    elif package == "paddle":
        cuda = setting("version/__init__.py", r"^cuda_version *= '([\d.]+)'")
    elif package == "tensorflow":
        file = "python/platform/build_info.py"
        gpu = setting(file, r"'is_cuda_build', (True)")
        return _Build(bool(gpu), setting(file, r"'cuda_version', '(\d+\.[\d.]+)'"))
    else:
        named = (re.match(rf"{package}-cuda(\d\d)", name) for name in installed)
        cuda = min((match[1] for match in named if match), default=None)
    return _Build(bool(cuda) or package == "cupy", cuda)


def _frameworks(
    reading: DriverReading, installed: dict[str, str], *, allocate: bool
) -> Iterator[Finding]:
    for title, package, install, program in _FRAMEWORKS:
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            continue
        build = _build(package, Path(spec.origin).parent, installed)
        supported = (reading.cuda_version or 0) // 1000  # minor versions are compatible
        if not build.gpu:
            yield Finding(PROBLEM, title, "this is a CPU-only build", f"install {install}")
            continue
        if build.cuda and 0 < supported < int(build.cuda.split(".")[0]):
            message = f"built for CUDA {build.cuda}, but the driver supports only CUDA {supported}"
            fix = f"upgrade the driver, or install a build for CUDA {supported}"
            yield Finding(PROBLEM, title, message, fix)
        else:
            yield Finding(OK, title, f"built for CUDA {build.cuda or ''}".strip())
        if allocate:
            yield _allocate(title, program, install)


def _allocate(title: str, program: str, install: str) -> Finding:
    growth = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    fix = f"mend the findings above, free some GPU memory, or reinstall {install}"
    try:
        child = subprocess.run(
            [sys.executable, "-c", program],
            env=os.environ | growth,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=180,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return Finding(PROBLEM, title, "an allocation did not finish in 3 minutes", fix)
    if child.returncode == 0:
        return Finding(OK, title, "allocated on the GPU")
    lines = child.stderr.strip().splitlines() or [f"exit status {child.returncode}"]
    cause = next((line for line in reversed(lines) if re.match(r"[\w.]+Error\b", line)), lines[-1])
    return Finding(PROBLEM, title, f"could not allocate: {cause}", fix)


def _jupyter() -> Iterator[Finding]:
    install = "install jupyter_gpumem in the server's environment, and restart the server"
    if importlib.util.find_spec("jupyter_server") is None:
        yield Finding(NOTE, "sidebar", "this environment has no Jupyter server to check", install)
        return
    from jupyter_core.paths import jupyter_config_path, jupyter_path
    from jupyter_server.extension.config import ExtensionConfigManager

    extensions = ExtensionConfigManager(read_config_path=jupyter_config_path())
    if extensions.get_jpserver_extensions().get("jupyter_gpumem"):
        yield Finding(OK, "server extension", "enabled")
    else:
        fix = "jupyter server extension enable jupyter_gpumem, and restart the server"
        yield Finding(PROBLEM, "server extension", "not enabled", fix)

    folders = map(Path, jupyter_path("labextensions", "jupyter-gpumem"))
    configs = (_read(Path(each, "labconfig", "page_config.json")) for each in jupyter_config_path())
    if not any((folder / "package.json").exists() for folder in folders):
        yield Finding(PROBLEM, "lab extension", "not installed", install)
    elif next((each for each in map(_disabled, configs) if each is not None), False):
        fix = "jupyter labextension enable jupyter-gpumem"
        yield Finding(PROBLEM, "lab extension", "disabled", fix)
    else:
        yield Finding(OK, "lab extension", "installed")


def _disabled(page_config: str) -> bool | None:
    try:
        return bool(json.loads(page_config)["disabledExtensions"]["jupyter-gpumem"])
    except (ValueError, KeyError, TypeError):
        return None
