"""The facts about an out-of-memory error that only its kernel knows, taken as its cell ends.

The error's own figures say how things stood when it was raised. What has gone since then, as the
stack unwound or a trainer tidied up, was the failed call's own. What goes after that, while IPython
formats the traceback, was garbage: the formatting tends to set off a collection.
"""

from __future__ import annotations

import collections
import os
import sys
import time
from collections.abc import Iterator

from ...core import cuda, remedies
from ...core.messages import CauseCode, Counters, Facts, Step, Suspect
from ...core.shell import CellResult
from ...core.sizes import MIB
from ...frameworks import counters_on, models
from ...frameworks.base import Framework
from ...frameworks.fixed import FixedAtStart
from ...memory import elsewhere, errors, fragments, paths
from ...memory.holdings import Holding, Holdings
from ...memory.search import Search, searching
from ...memory.walk import Root
from ...runtime.context import Context
from ..history.record import Record
from ..history.since import since
from ..limit.selection import INITIAL
from ..limit.visible_devices import ORDER, VISIBLE
from ..why import parts
from .needs import Needs

_SECONDS, _ELSEWHERE_SECONDS = 0.15, 0.05  # of the half second that a hint may take
_MOST_SUSPECTS = 20
_EACH_PASS = "In a loop, run that at the start of each pass."

Reading = dict[cuda.Device, dict[Framework, Counters]]


class Failures:
    def __init__(self, frameworks: list[Framework]) -> None:
        self.latest: Facts | None = None
        self.is_current = False  # no cell or command has changed the kernel since
        self._frameworks = frameworks
        self._known = id(getattr(sys, "last_value", None))  # the error must not be kept alive
        self._shown: dict[int, Reading] = {}  # by the id of the error that was shown last

    def before_cell(self) -> None:
        self.is_current = False
        self._known = id(getattr(sys, "last_value", None))

    def before_traceback(self) -> None:
        error = sys.exc_info()[1]
        is_ours = error is not None and errors.find(error, self._frameworks)
        self._shown = {id(error): _read(self._frameworks)} if is_ours else {}

    def after_cell(self, context: Context, result: CellResult | None) -> list[str]:
        """Take the facts if the GPU ran out. If the host did, return the line that says so."""
        error, shown = result.error_in_exec if result else None, getattr(sys, "last_value", None)
        earlier, self._shown = self._shown.get(id(error), {}), {}
        if error is None and id(shown) != self._known:
            error = shown  # %run and %%capture show an error without failing the cell
        if error is not None and (found := errors.find(error, self._frameworks)):
            self.latest, self.is_current = _facts(context, error, *found, earlier), True
        elif error is not None:
            return errors.other_shortage(error, self._frameworks)
        return []


def _read(frameworks: list[Framework]) -> Reading:
    return {device: counters_on(device, frameworks) for device in cuda.contexts()}


def _facts(
    context: Context,
    error: BaseException,
    framework: Framework,
    cause: BaseException,
    earlier: Reading,
) -> Facts:
    said = framework.figures(cause)
    on = _read(context.frameworks)
    own = {device: each[framework] for device, each in on.items() if framework in each}
    fullest = max(own, key=lambda each: own[each]["allocated"] or 0, default=None)
    device = next((each for each in own if each.ordinal == said.ordinal), fullest)
    now = own[device] if device else Counters(allocated=None, cached=None, peak=None, limit=None)
    then = earlier.get(device, {}).get(framework, now) if device else now
    allocated = then["allocated"] if said.allocated is None else said.allocated
    collected = max(0, (then["allocated"] or 0) - (now["allocated"] or 0))
    needs = Needs(context.shell, error)
    facts = Facts(
        time=time.time(),
        framework=framework.title,
        fixed_at_start=isinstance(framework, FixedAtStart),
        device=device.key if device else None,
        visible=[each.key for each in cuda.devices()],
        started_with={name: INITIAL[name] for name in (VISIBLE, ORDER) if name in INITIAL},
        asks_for=os.environ.get(VISIBLE),
        requested=said.requested,
        free=said.free,
        allocated=allocated,
        cached=then["cached"] if said.cached is None else said.cached,
        released_since=max(
            0,
            (said.allocated or 0)
            + (said.cached or 0)
            - (now["allocated"] or 0)
            - (now["cached"] or 0),
        ),
        cap=now["limit"] or said.cap or (framework.own_cap(device) if device else None),
        cap_is_ours=bool(device and framework.is_capped_by_us(device, now["limit"])),
        uncap=framework.uncap,
        trains=needs.trains,
        pinned=0,
        made={},
        uses={},
        leftovers=[],
        suspects=[],
    )
    if device:
        with searching(context.shell, context.frameworks, _SECONDS) as search:
            parts.search_everything(search, context.frameworks, _ELSEWHERE_SECONDS)
            holdings, record = Holdings(search, context), context.shared.get(Record)
            _Sorter(facts, search, holdings, error, needs).sort(
                device, framework, on[device], collected
            )
        inputs = context.shell.history_manager.input_hist_parsed
        for each in facts["suspects"]:
            if each["code"] == "variables" and each["variable"]:
                each["since"] = since(each["variable"], each["bytes"], record.cells, inputs)
    return facts


class _Sorter:
    """Divides the memory in use into the failed call's own, what it needs, and suspects."""

    def __init__(
        self, facts: Facts, search: Search, holdings: Holdings, error: BaseException, needs: Needs
    ) -> None:
        self._facts, self._search, self._holdings, self._needs = facts, search, holdings, needs
        self._call = [r for r in search.roots if r.kind == "traceback" and r.value.error is error]
        self._used = self._used_roots()

    def _used_roots(self) -> set[Root]:
        roots, below = self._search.roots, collections.defaultdict(list)
        for root in roots:
            parent = root.parent
            while parent:
                below[parent].append(root)
                parent = parent.parent
        named = (
            root for root in roots if root.kind == "variable" and root.name in self._needs.names
        )
        used = [*self._call, *named]
        found = set(used)
        for root in used:
            fresh = {*root.reaches, *below[root]} - found
            found |= fresh
            used += fresh
        return found

    def _is_used(self, holding: Holding) -> bool:
        holders = self._holdings.holders(holding, holding.blocks)
        if holding.role == "gradients" and not self._needs.trains:
            return False
        if (
            holding.role == "optimizer" and self._needs.trains
        ):  # it refers to its model, not the reverse
            return True
        return holding.role != "hooks" and not self._used.isdisjoint(holders)

    def sort(
        self,
        device: cuda.Device,
        framework: Framework,
        allocators: dict[Framework, Counters],
        collected: int,
    ) -> None:
        facts, made, uses = self._facts, collections.Counter[str](), collections.Counter[str]()
        here = [each for each in self._holdings.all if each.ordinal == device.ordinal]
        for holding in here:
            root = holding.root
            by_role = {role or "other": size for role, size in holding.roles.items()}
            if root in self._call:
                made.update(by_role)
                facts["pinned"] += holding.bytes
            elif root.kind != "variable" or not self._is_used(holding):
                self._suspect(holding)
            elif self._piles_up(holding):
                advice = ".item() or .detach()" if holding.role == "activations" else "it in RAM"
                self._suspect(holding, f"It grows as the cell runs: keep {advice} instead.")
            elif holding.role == "activations":  # of this very step, which a retry makes again
                made.update(by_role)
                facts["leftovers"] += self._holdings.steps(holding) or ()
            else:
                uses.update(by_role)
        in_use = allocators[framework]["allocated"] or 0
        made["temporaries"] = max(0, (facts["allocated"] or 0) - in_use - collected)
        if collected >= MIB and framework.keeps_pool and models.forgettable_classes():
            forget = remedies.step(models.FORGOTTEN_PATH, code=models.FORGOTTEN_CODE)
            self._add("library", models.FORGOTTEN_LABEL, collected, [forget], _EACH_PASS)
        elif collected >= MIB:
            advice = "In a loop, call gc.collect() at the start of each pass."
            self._add("variables", elsewhere.CYCLES, collected, [remedies.step("")], advice)
        nameless = in_use - sum(each.bytes for each in here)
        if nameless >= parts.FROZEN_BYTES and elsewhere.is_frozen():
            self._add("library", parts.FROZEN_LABEL, nameless, [parts.UNFREEZE])
        facts["made"], facts["uses"] = dict(+made), dict(+uses)
        facts["suspects"] += self._caches(device, framework, allocators)

    def _piles_up(self, holding: Holding) -> bool:
        root = holding.root
        if root.model or holding.role in ("weights", "gradients", "optimizer"):
            return False
        grows = root.form == "container" and len(holding.blocks) >= 4 and self._needs.appends
        return grows or (holding.role == "activations" and root.name in self._needs.accumulated)

    def _suspect(self, holding: Holding, advice: str = "") -> None:
        root = holding.root
        if holding.bytes < MIB or len(self._facts["suspects"]) >= _MOST_SUSPECTS:
            return
        if root.tag == "uninspected":  # nothing is known of it, so nothing is advised
            return
        codes: dict[str, CauseCode] = {"library": "library", "traceback": "earlier-error"}
        label = holding.label
        if root.tag == "unsearched":  # as a rule it is garbage, which takes longer to prove
            label = "objects that no variable reaches"
            advice = "If they stay, `%gpumem why` has the time to find their holder."
        elif root.tag == "forgotten models":
            advice = _EACH_PASS
        elif holding.role == "hooks":
            advice = "The hooks will store more until they are removed."
        self._add(
            codes.get(root.kind, "variables"),
            label,
            holding.bytes,
            self._holdings.steps(holding),
            advice,
            paths.head(root.path) if root.path and holding.label == root.label else "",
        )

    def _add(
        self,
        code: CauseCode,
        label: str,
        size: int,
        steps: list[Step] | None,
        advice: str = "",
        variable: str = "",
    ) -> None:
        suspect = Suspect(
            code=code,
            label=label,
            variable=variable,
            bytes=size,
            steps=steps,
            advice=advice,
            line="",
            since="",
        )
        self._facts["suspects"].append(suspect)

    def _caches(
        self, device: cuda.Device, failed: Framework, allocators: dict[Framework, Counters]
    ) -> Iterator[Suspect]:
        """What is held and not in use: the failed framework's fragments, and the others' pools."""
        blank = Suspect(
            code="own-pool",
            label="",
            variable="",
            bytes=0,
            steps=None,
            advice="",
            line="",
            since="",
        )
        for framework, counters in allocators.items():
            if framework is not failed and framework.keeps_pool:
                # With no figure for its pool, the diagnosis works it out from the driver's.
                yield {
                    **blank,
                    "label": f"{framework.title}'s pool",
                    "bytes": counters["cached"] or 0,
                }
            elif framework is not failed:
                label, steps = f"{framework.title}'s cache", [remedies.step("")]
                yield {
                    **blank,
                    "code": "library",
                    "label": label,
                    "bytes": counters["cached"] or 0,
                    "steps": steps,
                }
            elif framework.defragment and (cached := self._facts["cached"] or 0) >= 32 * MIB:
                pins = fragments.pins(
                    framework, device, self._holdings, lambda each: each.root not in self._call
                )
                named = pins.pinned > cached / 2
                yield {
                    **blank,
                    "code": "fragmentation",
                    "label": pins.text if named else "",
                    "bytes": cached,
                    "steps": pins.steps if named else None,
                    "line": framework.defragment,
                }
