"""Build the JavaScript for a wheel or an sdist, unless it was built from these very sources."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCES = ("package.json", "package-lock.json", "tsconfig.json", "src", "style", "schema")
_NEEDS_NODE = (
    "jupyter_gpumem: building from these sources needs Node.js 20.19 or later, with npm on PATH. "
    "Install it, or install a wheel or an sdist, which have the JavaScript built."
)


def _fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in _SOURCES:
        for path in sorted([folder / name, *(folder / name).glob("**/*")]):
            if path.is_file():
                digest.update(path.relative_to(folder).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def _read(path: Path) -> str | None:
    return path.read_text() if path.exists() else None


class JavaScriptHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sources, package = Path(self.root, "labextension"), Path(self.root, "jupyter_gpumem")
        stamp, fingerprint = package / "static" / "sources.sha256", _fingerprint(sources)
        if _read(stamp) == fingerprint and (package / "labextension" / "package.json").exists():
            return
        npm = shutil.which("npm")
        if npm is None:
            raise SystemExit(_NEEDS_NODE)
        for output in (sources / "lib", package / "static", package / "labextension"):
            shutil.rmtree(output, ignore_errors=True)
        lock, installed = sources / "package-lock.json", sources / "node_modules/.package-lock.json"
        if not installed.exists() or installed.stat().st_mtime < lock.stat().st_mtime:
            subprocess.run([npm, "ci"], cwd=sources, check=True)
        # jupyter-builder is beside this interpreter, whose environment may not be activated.
        path = os.pathsep.join([os.environ["PATH"], sysconfig.get_path("scripts")])
        subprocess.run(
            [npm, "run", "build"], cwd=sources, env=os.environ | {"PATH": path}, check=True
        )
        stamp.write_text(fingerprint)
