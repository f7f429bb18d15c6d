"""The change and the peak of a stretch of code, by the frameworks' own counters."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass

from ...core.messages import Counters, DeviceKey, Gpu, by_key, combined
from ...core.sizes import format_bytes, format_change, known_sum
from ...core.threads import start_thread
from ...monitor.local import Local
from .record import peak_between, traced_peak

_SAMPLE_SECONDS = 0.01
_UNTOUCHED = Counters(allocated=0, cached=0, peak=0, limit=None)


@dataclass(frozen=True)
class DeviceMeasurement:
    index: int | None
    change: int | None  # of the memory in use
    peak: int | None
    exact: bool  # otherwise the peak was sampled, and is a lower bound
    driver_change: int | None  # with the cache and the context
    _is_telling: bool = True  # a bound says nothing if it is only the start or the end

    def __str__(self) -> str:
        figures = []
        if self.change is not None:
            peak = f", peak {'' if self.exact else 'at least '}{format_bytes(self.peak)}"
            figures.append(f"change {format_change(self.change)}{peak * self._is_telling}")
        if self.driver_change is not None:
            figures.append(f"with the cache and the context {format_change(self.driver_change)}")
        name = "GPU" if self.index is None else f"GPU {self.index}"
        return f"{name}: {'; '.join(figures) or 'unknown'}"


class Measurement:
    """A context manager. It only reads: the frameworks' peak counters are never reset."""

    def __init__(self, local: Local) -> None:
        self._local = local
        self.devices: list[DeviceMeasurement] = []
        self._done = threading.Event()

    @property
    def change(self) -> int | None:
        return known_sum([device.change for device in self.devices]) if self.devices else 0

    @property
    def peak(self) -> int | None:
        """The sum of each GPU's peak."""
        return known_sum([device.peak for device in self.devices]) if self.devices else 0

    @property
    def exact(self) -> bool:
        return all(device.exact for device in self.devices)

    def __enter__(self) -> Measurement:
        self._gpus = by_key(self._local.read_gpus(thorough=False))
        self._highest: dict[DeviceKey, int] = {}
        self._frameworks = self._local.frameworks()
        for framework in self._frameworks:
            framework.tracer.record(on=True)
        self._started, self._before = time.time(), self._sample()
        self._done.clear()
        self._sampler = start_thread("gpumem-measure", self._follow)
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()
        gpus = by_key(self._local.read_gpus(thorough=False))
        try:
            self.devices = [self._result(key, usage, gpus) for key, usage in self._sample().items()]
        finally:
            for framework in self._frameworks:
                framework.tracer.record(on=False)

    def _follow(self) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> dict[DeviceKey, Counters]:
        allocators = self._local.status()["allocators"]
        usages = {key: combined(each.values()) for key, each in allocators.items()}
        for key, usage in usages.items():
            self._highest[key] = max(self._highest.get(key, 0), usage["allocated"] or 0)
        return usages

    def _result(
        self, key: DeviceKey, after: Counters, gpus: dict[DeviceKey, Gpu]
    ) -> DeviceMeasurement:
        before = self._before.get(key, _UNTOUCHED)
        then, now = self._gpus.get(key), gpus.get(key)
        index, driver_change = now["index"] if now else None, None
        if then and now and then["own"] is not None and now["own"] is not None:
            driver_change = now["own"] - then["own"]
        if after["allocated"] is None or "counted_at" in before or "counted_at" in after:
            return DeviceMeasurement(index, None, None, False, driver_change)
        peak, exact = peak_between(before, after, self._highest[key])
        if not exact:
            peak, exact = traced_peak(self._frameworks, key, self._started, peak)
        change = after["allocated"] - (before["allocated"] or 0)
        is_telling = exact or peak > max(after["allocated"], before["allocated"] or 0)
        return DeviceMeasurement(index, change, peak, exact, driver_change, is_telling)

    def __repr__(self) -> str:
        if not self._done.is_set():
            return "Measures inside a `with` block, and has not finished."
        return "\n".join(map(str, self.devices)) or "No GPU memory was used."
