"""The kernel's limit and growth, and a true account of where they hold."""

from __future__ import annotations

import os

from . import choice, cuda
from .environment import Override
from .frameworks import usage_on
from .frameworks.base import Framework, Wanted
from .reports import NEEDS_RESTART, NOT_APPLIED, Gpu, Setting, State, bare
from .sizes import Limit, format_bytes, parse_limit


class Settings:
    def __init__(self, frameworks: list[Framework]) -> None:
        self.limit: Limit | None = None
        self._growth: bool | None = None  # None follows the limit
        self._frameworks = frameworks
        self._growth_variables = [
            (Override(each.growth_variable[0]), each.growth_variable[1], each)
            for each in frameworks
            if each.growth_variable
        ]

    @property
    def grows(self) -> bool:
        return self.limit is not None if self._growth is None else self._growth

    def set_limit(self, value: object, gpus: list[Gpu]) -> None:
        limit = parse_limit(value)
        largest = max((gpu["total"] or 0 for gpu in choice.visible(gpus)), default=0)
        if limit and limit.size and 0 < largest < limit.size:
            raise ValueError(
                f"{value} is more than the GPU has ({format_bytes(largest)}); for all of it, use 1"
            )
        self.limit = limit
        self._apply()

    def set_growth(self, growth: bool) -> None:
        self._growth = growth
        self._apply()

    def _apply(self) -> None:
        for variable, value, _ in self._growth_variables:
            # The user's own variable gives way to `growth on`, but not to growth that is implied.
            ours = self.grows and (self._growth or variable.theirs() is None)
            variable.set(value if ours else None)
        for framework in self._frameworks:
            framework.configure(Wanted(self.limit, self.grows))

    def problem(self) -> str | None:
        """Why the limit does not hold for a framework in use. Safe on any thread."""
        states = [each.state() for each in self._frameworks if self.limit and each.imported()]
        failed = [state for state in states if state["state"] in (NEEDS_RESTART, NOT_APPLIED)]
        return "; ".join(state["reason"] for state in failed) or None

    def describe_limit(self, gpus: list[Gpu]) -> Setting:
        limit, states = self.limit, self._states()
        growth = f"Growth is {'on' if self.grows else 'off'}."
        if limit is None:
            summary = f"No limit. {growth}"
            return Setting(summary=summary, bytes=None, states=states, notes=[], warnings=[])
        totals = [device.total for device in cuda.devices()] or [
            gpu["total"] - (gpu["reserved"] or 0) for gpu in choice.visible(gpus) if gpu["total"]
        ]
        caps = sorted({limit.bytes_of(total) for total in totals})
        amount = " or ".join(format_bytes(cap) for cap in caps) or str(limit)
        if caps and limit.size is None:
            amount += f" ({limit})"
        warnings = self._warnings(limit, gpus)
        if not totals:
            warnings.append("No GPU is visible to this kernel; %gpumem doctor says why.")
        return Setting(
            summary=f"Limit: {amount} per GPU. {growth}",
            bytes=caps[0] if caps else limit.size,
            states=states,
            notes=["The CUDA context, a few hundred MiB, comes on top."],
            warnings=warnings + self._growth_warnings(),
        )

    def describe_growth(self) -> Setting:
        notes = []
        if self.grows:
            summary = "Growth is on: frameworks take memory as they need it."
            if self.limit is None and any(
                each.package == "jax" and each.installed() for each in self._frameworks
            ):
                notes.append("JAX still stops at 75% of the GPU; %gpumem limit 1 lifts that.")
        else:
            summary = "Growth is off: TensorFlow and JAX take their whole share at once."
        return Setting(
            summary=summary,
            bytes=None,
            states=self._states(),
            notes=notes,
            warnings=self._growth_warnings(),
        )

    def _states(self) -> list[State]:
        return [each.state() for each in self._frameworks if each.installed()]

    def _warnings(self, limit: Limit, gpus: list[Gpu]) -> list[str]:
        warnings = []
        driver_figures = {bare(gpu["uuid"]): gpu["own"] for gpu in gpus}
        for device in cuda.contexts():
            for framework, usage in usage_on(device, self._frameworks).items():
                if usage["cached"] is not None:
                    held = (usage["allocated"] or 0) + usage["cached"]
                else:  # the driver's figure includes the context, so it counts only if uncapped
                    held = min(driver_figures.get(device.uuid) or 0, usage["limit"] or device.total)
                if held > limit.bytes_of(device.total):
                    warnings.append(
                        f"{framework.title} already holds {format_bytes(held)}, more than the cap. "
                        "A limit frees nothing: see %gpumem why."
                    )
        active = [each.title for each in self._frameworks if each.imported()]
        if len(active) > 1:
            warnings.append(f"{' and '.join(active)} are loaded, and each may take the whole cap.")
        return warnings

    def _growth_warnings(self) -> list[str]:
        return [
            f"Your {variable.name}={theirs} decides whether {framework.title} grows."
            for variable, value, framework in self._growth_variables
            if (theirs := os.environ.get(variable.name)) is not None
            and (theirs == value) != self.grows
            and framework.installed()
        ]
