"""JupyterLab with the tour and PyTorch: on the real GPU if there is one, else on the simulator.

Arguments go on to JupyterLab. It works on copies of the notebooks, in build/demo.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
from pathlib import Path

from jupyter_gpumem.machine.nvml import Driver

from . import environments

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    simulated = not Driver().read().devices
    folder = ROOT / "build" / "demo"
    shutil.copytree(ROOT / "notebooks", folder / "notebooks", dirs_exist_ok=True)
    python = environments.prepare("torch")
    spec = {
        "argv": [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": "PyTorch (simulated GPU)" if simulated else "PyTorch",
        "language": "python",
        "env": {"PYTHONPATH": str(ROOT)},
    }
    (folder / "kernels" / "python3").mkdir(parents=True, exist_ok=True)
    (folder / "kernels" / "python3" / "kernel.json").write_text(json.dumps(spec))
    os.environ["JUPYTER_PATH"] = str(folder)
    os.environ["JUPYTERLAB_WORKSPACES_DIR"] = str(folder / "workspaces")

    command = [sys.executable, "-m", "jupyterlab", str(folder / "notebooks" / "tour.ipynb")]
    if os.geteuid() == 0:
        command.append("--allow-root")
    if simulated:
        print("No NVIDIA GPU was found, so this runs on a SIMULATED one.", flush=True)
        command = [sys.executable, str(ROOT / "tests" / "gpusim" / "gpusim"), "run", *command]
    os.execv(command[0], [*command, *sys.argv[1:]])


if __name__ == "__main__":
    main()
