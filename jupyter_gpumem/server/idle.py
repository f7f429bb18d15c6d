"""The opt-in release of an idle kernel's caches, and the log of kernels that park when idle."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence

from ..commands import COMMANDS
from ..core.text import printable
from ..monitor.registry import Kernel
from .actions import Actions


class IdlePolicy:
    def __init__(self, actions: Actions, seconds: float, log: logging.Logger) -> None:
        self._actions = actions
        self._seconds = seconds
        self._log = log
        # One release for each idle period, by the kernel's id and its last activity.
        self._releases: dict[tuple[str, float], asyncio.Task[None]] = {}

    def check(self, kernels: Sequence[Kernel]) -> None:
        for kernel in kernels:
            self._log_parking(kernel)
        if not self._seconds:
            return
        periods = [
            (kernel.id, kernel.last_activity)
            for kernel in kernels
            if kernel.state in ("idle", "unused")
            and kernel.last_activity
            and time.time() - kernel.last_activity >= self._seconds
        ]
        self._releases = {
            period: self._releases.get(period) or asyncio.create_task(self._release(period[0]))
            for period in periods
        }

    def _log_parking(self, kernel: Kernel) -> None:
        """A kernel parks by itself, and leaves a line beside its socket."""
        if address := self._actions.kernels.attacher.of(kernel.id).address:
            with contextlib.suppress(OSError):
                report = address.with_suffix(".log")
                lines = report.read_text(errors="replace").splitlines()
                if lines:
                    report.unlink()
                for line in lines:
                    self._log.info("%s", printable(f"Idle notebook {kernel.name}: {line}"))

    async def _release(self, kernel_id: str) -> None:
        kernels = self._actions.kernels
        for holder in (await kernels.snapshot(fresh=True)).holders:
            cached = any(use.cached for use in holder.devices.values())
            if holder.kernel_id == kernel_id and cached and kernels.address(holder):
                answer = await self._actions.complete(holder, COMMANDS["trim"], {})
                verb = "Released" if answer["status"] == "done" else "Could not release"
                self._log.info(
                    "%s the caches of idle kernel %s: %s", verb, kernel_id, answer["message"]
                )
