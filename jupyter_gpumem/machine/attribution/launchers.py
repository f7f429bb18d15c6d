"""Whether the server or editor that started a kernel is alive, dead, or unknown.

Jupyter names the launcher in JPY_PARENT_PID. VS Code does not. It is known by the name that it
gives the connection file, and it spawns the kernel as a plain child in its own process group
(kernelProcess.node.ts and proc.node.ts in microsoft/vscode-jupyter).
"""

from __future__ import annotations

import re

from ..readings import Process, ProcessTable


def _from_vs_code(kernel: Process) -> bool:
    return bool(re.match("kernel-v[23]", kernel.connection or ""))


def live_launcher(kernel: Process, table: ProcessTable) -> Process | None:
    if _from_vs_code(kernel):  # it only passes on the JPY_PARENT_PID of whatever started it
        parent = table.processes.get(kernel.ppid)
        return parent if parent and parent.pid != 1 and parent.group == kernel.group else None
    launcher = table.processes.get(kernel.launcher or 0)
    # A younger process has only reused the pid.
    return launcher if launcher and launcher.start <= kernel.start else None


def abandonment(kernel: Process, table: ProcessTable) -> str | None:
    """The evidence that a kernel's launcher has died. Having pid 1 as its parent is none."""
    parent = table.processes.get(kernel.ppid)
    if parent is None or live_launcher(kernel, table):
        return None
    if _from_vs_code(kernel):
        # A child is in its parent's session, unless it has left it or has been adopted.
        adopted = kernel.session not in (kernel.pid, parent.session) and parent.uid is not None
        return "The VS Code process that started this kernel is gone." if adopted else None
    # Under a parent that passed the variable on, the number may be another machine's.
    if kernel.launcher is None or parent.launcher == kernel.launcher:
        return None
    return f"The server or editor that started this kernel (pid {kernel.launcher}) is gone."
