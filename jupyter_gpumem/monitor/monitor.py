"""Taking snapshots, for any number of readers, without ever keeping one waiting for long.

There are two samplers. The inner one owns NVML. The outer one asks the agents, waits briefly
for the inner one and reads the processes, so kernels stay current while the driver hangs. It is
a thread of its own because /proc can block too, on a process that is stuck in the driver.
"""

from __future__ import annotations

import concurrent.futures
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..kernel.folder import VARIABLE, runtime_folder
from ..kernel.protocol import Gpu
from ..machine.nvml import Driver
from ..machine.processes.scanner import Scanner
from ..machine.readings import DriverReading, Kernel, Problem, Report, Viewer
from . import agents, registry
from .holders import attribute
from .sampler import Sampler
from .snapshot import Snapshot

DRIVER_SECONDS = 1.0
WAKING_SECONDS = 4.0  # without persistence mode, a GPU takes seconds to wake
TERMINAL_SECONDS = 10.0  # a command may get no second reading, and holds up nothing else
_OWN_SECONDS = 2.0

_HUNG = Problem(
    "driver-hung",
    "The NVIDIA driver is not answering. If nvidia-smi hangs too, the machine needs a reboot.",
)


class Monitor:
    def __init__(
        self,
        viewer: Viewer,
        *,
        own_report: Callable[[], Report] | None = None,
        log: logging.Logger | None = None,
    ) -> None:
        self.viewer = viewer
        self.managed: Sequence[Kernel] = ()  # a server keeps this current
        self.scanner = Scanner()
        self._own_report = own_report
        self._log = log
        self._driver = Sampler("gpumem-driver", Driver().read)
        self._snapshots = Sampler("gpumem-snapshot", self._take)
        self._reports: dict[int, Report] = {}
        self._logged: set[str] = set()
        self._thorough = False
        self._born = time.time()

    def request(
        self, *, max_age: float = 0.0, thorough: bool = False
    ) -> tuple[concurrent.futures.Future[Snapshot], float]:
        """A snapshot to come, and how long to wait for it. `thorough` rereads all processes."""
        self._thorough |= thorough
        patience = self._snapshots.patience(self._driver_seconds() + _OWN_SECONDS)
        return self._snapshots.request(max_age), patience

    def is_recent(self, max_age: float) -> bool:
        return self._snapshots.is_recent(max_age)

    def snapshot(self, *, max_age: float = 0.0, thorough: bool = False) -> Snapshot:
        future, patience = self.request(max_age=max_age, thorough=thorough)
        try:
            return future.result(patience)
        except concurrent.futures.TimeoutError:
            return self.last(stale=True)

    def last(self, *, stale: bool = False) -> Snapshot:
        """The latest snapshot, with its age as of now. This never waits."""
        last = self._snapshots.last or Snapshot(self._born, stale=True, problems=(_HUNG,))
        return replace(last, stale=stale or last.stale, age=max(0.0, time.time() - last.time))

    def reading(self) -> tuple[DriverReading, bool]:
        """The driver's figures, and whether they are stale."""
        patience = self._driver.patience(self._driver_seconds())
        try:
            return self._driver.request(0).result(patience), False
        except concurrent.futures.TimeoutError:
            return replace(self._driver.last or DriverReading(self._born), problem=_HUNG), True

    def _driver_seconds(self) -> float:
        """How long the driver may take. One that is always slow is not hung."""
        interactive = self.viewer.is_server or self.viewer.is_kernel
        longest = WAKING_SECONDS if interactive else TERMINAL_SECONDS
        if self._driver.last is None:
            return longest
        return min(longest, max(DRIVER_SECONDS, 2 * self._driver.duration))

    def _take(self) -> Snapshot:
        thorough, self._thorough = self._thorough, False
        problems = []
        try:
            files = list(runtime_folder().iterdir())
        except OSError as error:
            files = []
            message = f"Kernels cannot be reached: {error}. Set {VARIABLE} to another folder."
            problems.append(Problem("runtime-folder", message))
        self._reports = agents.poll(files, self._reports)
        if self._own_report and self.viewer.pid not in self._reports:
            self._reports[self.viewer.pid] = self._own_report()
        reading, stale = self.reading()
        kernels = [*self.managed, *registry.published_kernels(files)]
        pids = frozenset(kernel.pid for kernel in kernels if kernel.pid).union(self._reports)
        table = self.scanner.read(reading, pids, thorough=thorough)
        snapshot = attribute(
            reading, table, kernels, self._reports, self.viewer, now=time.time(), stale=stale
        )
        if problems:
            snapshot = replace(snapshot, problems=(*snapshot.problems, *problems))
        self._log_news(snapshot)
        return snapshot

    def _log_news(self, snapshot: Snapshot) -> None:
        faults = {problem.message for problem in snapshot.problems}
        faults.update(f"GPU {each.index}: {each.error}" for each in snapshot.devices if each.error)
        if self._log:
            for fault in faults - self._logged:
                self._log.warning("%s", fault)
        self._logged = faults


def gpus_for(snapshot: Snapshot, pid: int) -> list[Gpu]:
    """The GPUs as the kernel with this pid is told about them."""
    holder = next((holder for holder in snapshot.holders if pid in holder.pids), None)
    known = not snapshot.stale and not any(p.code == "pids-not-ours" for p in snapshot.problems)
    gpus = []
    for device in snapshot.devices:
        if device.uuid is None or device.error:
            continue
        sizes = snapshot._sizes.get(device.uuid, {})
        others = set(holder.pids if holder else ()) - {pid}
        gpus.append(
            Gpu(
                uuid=device.uuid,
                index=device.index,
                total=device.total,
                reserved=device.reserved,
                free=device.free,
                own=sizes.get(pid, 0) if known else None,
                children=sum(sizes.get(other) or 0 for other in others),
            )
        )
    return gpus
