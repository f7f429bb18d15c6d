"""Checking the chain from the driver to the panel. No framework is imported here."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Final, Literal, NamedTuple

import psutil

from ... import frameworks
from ...core import faults
from ...core.sizes import format_bytes
from ...core.terminal import DONE, FAILED
from ...core.text import printable
from ...frameworks.base import Framework
from ...machine.processes import system
from ...machine.readings import DriverReading
from ...monitor.local import Local
from ...monitor.monitor import Monitor
from ...monitor.survey import Survey
from ..limit import visible_devices

OK: Final = "ok"
NOTE: Final = "note"
PROBLEM: Final = "problem"
_RAM_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")  # in cgroups 2 and 1


class Finding(NamedTuple):
    level: Literal["ok", "note", "problem"]
    subject: str
    message: str
    fix: str = ""


def magic(local: Local, *, allocate: bool) -> None:
    findings = diagnose(local.monitor(), allocate=allocate, is_attached=local.is_attached())
    print(report(findings), flush=True)


def terminal(monitor: Monitor, *, allocate: bool) -> int:
    findings = diagnose(monitor, allocate=allocate)
    print(report(findings), flush=True)
    return FAILED if any(finding.level == PROBLEM for finding in findings) else DONE


def diagnose(
    monitor: Monitor, *, allocate: bool = False, is_attached: bool = False
) -> list[Finding]:
    snapshot = monitor.snapshot(thorough=True)
    reading, _ = monitor.reading()
    installed = {
        re.sub("[-_.]+", "-", (each.name or "").lower()): each.version
        for each in reversed(list(metadata.distributions()))  # the first on the path counts
    }
    return [
        _binding(installed),
        *_driver(reading, snapshot),
        _visible_devices(snapshot),
        *_container(),
        *_frameworks(reading, installed, allocate=allocate),
        *_jupyter(snapshot, is_attached=is_attached),
        *_faults(snapshot),
    ]


def report(findings: list[Finding]) -> str:
    lines = []
    for finding in findings:
        lines.append(f"{finding.level:<8} {finding.subject}: {finding.message}")
        if finding.fix:
            lines.append(f"{'':<8} Fix: {finding.fix}")
    return "\n".join(map(printable, lines))


def _binding(installed: dict[str, str]) -> Finding:
    """Three distributions have supplied the module `pynvml`, and they overwrite each other."""
    others = [name for name in ("pynvml", "nvidia-ml-py3") if name in installed]
    reinstall = "pip install --force-reinstall nvidia-ml-py"
    # From release 12 on, the distribution `pynvml` only depends on NVIDIA's.
    hollow = others == ["pynvml"] and not re.match(r"(\d|1[01])\.", installed["pynvml"])
    if others and not hollow:
        names = " and ".join(f"{name} {installed[name]}" for name in others)
        message = f"{names} can shadow NVIDIA's own binding"
        return Finding(PROBLEM, "pynvml", message, f"pip uninstall {' '.join(others)}; {reinstall}")
    if "nvidia-ml-py" not in installed:
        return Finding(PROBLEM, "pynvml", "nvidia-ml-py is not installed", reinstall)
    source = f"from nvidia-ml-py {installed['nvidia-ml-py']}"
    if hollow:
        message = f"{source}; the deprecated distribution pynvml adds a warning to each import"
        return Finding(NOTE, "pynvml", message, "pip uninstall pynvml")
    return Finding(OK, "pynvml", source)


def _driver(reading: DriverReading, snapshot: Survey) -> Iterator[Finding]:
    if reading.version:
        cuda = reading.cuda_version
        supports = f", for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}" if cuda else ""
        yield Finding(OK, "driver", f"the library loads; version {reading.version}{supports}")
    for problem in snapshot.problems:  # each message ends in its fix
        harmless = problem.code in ("pids-not-ours", "no-sizes")
        yield Finding(NOTE if harmless else PROBLEM, "driver", problem.message)
    for device in snapshot.devices:
        yield Finding(
            PROBLEM if device.error else OK, f"GPU {device.index}", device.error or device.name
        )


def _visible_devices(snapshot: Survey) -> Finding:
    name = visible_devices.VISIBLE
    if problem := visible_devices.parse(os.environ, snapshot.gpus_for(os.getpid())).problem:
        fix = "unset it, or list GPUs by the numbers or UUIDs of nvidia-smi -L"
        return Finding(PROBLEM, name, problem, fix)
    return Finding(OK, name, os.environ.get(name, "not set, so every GPU is visible"))


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if os.access(path, os.R_OK) else ""


def _container() -> Iterator[Finding]:
    devices = os.environ.get("NVIDIA_VISIBLE_DEVICES")
    abilities = set(os.environ.get("NVIDIA_DRIVER_CAPABILITIES", "all").split(","))
    if devices in ("", "none"):
        message = f"NVIDIA_VISIBLE_DEVICES={devices} asks for no GPU"
        yield Finding(PROBLEM, "container", message, "start it with --gpus all")
    if abilities.isdisjoint({"all", ""}) and (lacking := {"compute", "utility"} - abilities):
        message = f"NVIDIA_DRIVER_CAPABILITIES lacks {' and '.join(sorted(lacking))}"
        yield Finding(PROBLEM, "container", message, "start it with compute,utility")
    for name in ("CUDA_DEVICE_MEMORY_LIMIT", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"):  # HAMi's, MPS's
        if cap := os.environ.get(name) or os.environ.get(f"{name}_0"):
            message = f"{name} caps GPU memory at {cap}, however much is free"
            yield Finding(NOTE, "container", message, "ask for a larger share of the GPU")
    if not system.in_container():
        return
    yield Finding(NOTE, "container", "processes outside it show as unattributed memory")
    limits = (_read(Path("/sys/fs/cgroup", name)).strip() for name in _RAM_LIMITS)
    ram = next((int(limit) for limit in limits if limit.isdigit()), None)
    if ram is not None and ram < psutil.virtual_memory().total:
        message = f"RAM is limited to {format_bytes(ram)}; a kernel that exceeds it just dies"
        yield Finding(NOTE, "container", message, "raise the container's memory limit")
    if os.path.isdir("/dev/shm") and (shared := shutil.disk_usage("/dev/shm").total) <= 64 << 20:
        message = f"/dev/shm has only {format_bytes(shared)}, which data loaders' workers outgrow"
        yield Finding(NOTE, "container", message, "start it with --shm-size=8g")


def _frameworks(
    reading: DriverReading, installed: dict[str, str], *, allocate: bool
) -> Iterator[Finding]:
    for framework in frameworks.create():
        title, install, folder = framework.title, framework.distribution, framework.folder()
        if folder is None:
            continue
        build = framework.build(folder, installed)
        supported = (reading.cuda_version or 0) // 1000  # minor versions are compatible
        if build.rocm:
            yield Finding(NOTE, title, "not supported: this build is for AMD GPUs")
            continue
        if not build.gpu:
            yield Finding(PROBLEM, title, "this is a CPU-only build", f"install {install}")
            continue
        if build.cuda and 0 < supported < int(build.cuda.split(".")[0]):
            message = f"built for CUDA {build.cuda}, but the driver supports only CUDA {supported}"
            fix = f"upgrade the driver, or install a build for CUDA {supported}"
            yield Finding(PROBLEM, title, message, fix)
        else:
            yield Finding(OK, title, f"built for CUDA {build.cuda or ''}".strip())
        version = installed.get(framework.package)
        for limitation in framework.limitations(version) if version else ():
            yield Finding(NOTE, f"{title} {version}", limitation)
        if allocate:
            failure = _failure_to_allocate(framework)
            fix = f"mend the findings above, free some GPU memory, or reinstall {install}"
            if failure:
                yield Finding(PROBLEM, title, f"could not allocate: {failure}", fix)
            else:
                yield Finding(OK, title, "allocated on the GPU")


def _failure_to_allocate(framework: Framework) -> str | None:
    """Allocate once, in a subprocess that takes no more memory than it needs."""
    try:
        child = subprocess.run(
            [sys.executable, "-c", framework.trial],
            env=os.environ | frameworks.growth_environment([framework]),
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


def _faults(snapshot: Survey) -> Iterator[Finding]:
    """The errors of ours that were kept from the cells of this kernel, and of the user's others."""
    own = faults.latest()
    yield from (Finding(NOTE, "internal error", text) for text in own)
    for holder in snapshot.holders:
        status = None if holder.foreign else snapshot.status_of(holder)
        for text in status["faults"] if status else ():
            if not (holder.current and text in own):
                yield Finding(NOTE, "internal error", f"in {holder.name}, {text}")


def _jupyter(snapshot: Survey, *, is_attached: bool) -> Iterator[Finding]:
    # The server may have an environment of its own. Its extension attaches to a kernel before the
    # first cell, unless it is told not to, and publishes the kernel's id a moment later.
    if is_attached or any(each.current and each.kernel_id for each in snapshot.holders):
        yield Finding(OK, "server extension", "running in this kernel's server")
        return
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
