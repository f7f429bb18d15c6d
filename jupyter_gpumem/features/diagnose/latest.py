"""The causes of each kernel's latest out-of-memory error, as they were when it was first seen."""

from __future__ import annotations

import time

from ...core.messages import Cause
from ...frameworks import POOLED
from ...monitor.snapshot import Holder, anonymous
from ...monitor.survey import Survey
from .causes import diagnose
from .hints import can_fit
from .outside import Neighbours

_RECENT_SECONDS = 60.0  # after that, today's neighbours say nothing about the error


class Diagnoses:
    def __init__(self) -> None:
        self._known: dict[
            str, tuple[float, list[Cause]]
        ] = {}  # by holder id, with the error's time

    def causes(self, survey: Survey, holder: Holder) -> list[Cause]:
        status = None if holder.foreign else survey.status_of(holder)
        if status is None or (facts := status["failure"]) is None:
            return []
        if self._known.get(holder.id, (0.0,))[0] != facts["time"]:
            recent = time.time() - facts["time"] < _RECENT_SECONDS and not survey.stale
            gpus = survey.gpus_for(status["pid"])
            if not recent:
                for gpu in gpus:
                    gpu["workers"], gpu["free"] = [], facts["free"]
            causes = diagnose(facts, gpus, _neighbours(survey, holder) if recent else Neighbours())
            self._known = {id_: each for id_, each in self._known.items() if survey.find(id_)}
            self._known[holder.id] = facts["time"], causes
        return self._known[holder.id][1]

    def for_the_panel(self, survey: Survey, holder: Holder) -> dict[str, object]:
        """What a row shows, until the kernel runs another cell or is freed."""
        status = None if holder.foreign else survey.status_of(holder)
        failure = None
        if status and status["failure"] and status["failure_is_current"]:
            facts, causes = status["failure"], self.causes(survey, holder)
            failure = {"time": facts["time"], "causes": causes, "can_fit": can_fit(facts, causes)}
        changes, leak = (status["changes"], status["leak"]) if status else (None, None)
        restart = bool(status and status["limit_needs_restart"])
        return {
            "failure": failure,
            "leak": leak,
            "changes": changes,
            "limit_needs_restart": restart,
        }


def _neighbours(survey: Survey, me: Holder) -> Neighbours:
    """Without other users' names, since the hint is saved in the notebook."""
    holders = [each for each in anonymous(survey).holders if each.id != me.id]
    statuses = [(each.id, survey.status_of(each)) for each in holders]
    pools = {
        id_: title
        for id_, status in statuses
        for allocators in (status["allocators"].values() if status else ())
        for title in POOLED.intersection(allocators)
    }
    unattributed = {each.uuid: each.unattributed for each in survey.devices if not each.shared}
    resting = {each.id for each in holders if each.state in ("idle", "unused", "detached")}
    parkable = {id_ for id_, each in statuses if each and each["can_park"] and id_ in resting}
    return Neighbours(holders, unattributed, pools, parkable)
