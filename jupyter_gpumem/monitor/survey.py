"""A snapshot with the evidence behind it, which actions need and users do not get."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..core.messages import Gpu, Status, Worker
from ..machine.attribution.groups import Group, Grouping
from .snapshot import Holder, Snapshot, anonymous


@dataclass(frozen=True)
class Survey(Snapshot):
    """Its holders have no actions yet: those depend on the caller, see `policy`."""

    grouping: Grouping | None = None
    groups: Mapping[str, Group] = field(default_factory=dict)  # by holder id
    refusals: Mapping[str, str | None] = field(default_factory=dict)  # to signal it, by holder id
    sizes: Mapping[str, Mapping[int, int | None]] = field(default_factory=dict)  # by UUID and pid
    statuses: Mapping[int, Status] = field(default_factory=dict)  # by pid
    mismatches: Mapping[str, str] = field(default_factory=dict)  # of releases, by holder id

    def status_of(self, holder: Holder) -> Status | None:
        return next((self.statuses[pid] for pid in holder.pids if pid in self.statuses), None)

    def gpus_for(self, pid: int) -> list[Gpu]:
        """The GPUs as the kernel with this pid is told about them."""
        children = {each for holder in self.holders if pid in holder.pids for each in holder.pids}
        children.discard(pid)
        processes = self.grouping.table.processes if self.grouping else {}
        known = not self.stale and all(each.code != "pids-not-ours" for each in self.problems)
        others = [each for each in anonymous(self).holders if each.pids and pid not in each.pids]
        return [
            Gpu(
                uuid=device.uuid,
                index=device.index,
                total=device.total,
                reserved=device.reserved,
                free=device.free,
                own=self.sizes[device.uuid].get(pid, 0) if known else None,
                children=sum(self.sizes[device.uuid].get(child) or 0 for child in children),
                workers=[
                    Worker(pid=child, name=processes[child].name, bytes=size)
                    for child in sorted(children)
                    if (size := self.sizes[device.uuid].get(child))
                ],
                others=[
                    Worker(pid=each.pids[0], name=each.name, bytes=use.bytes)
                    for each in others
                    if (use := each.devices.get(device.uuid)) and use.bytes
                ],
            )
            for device in self.devices
            if device.uuid and not device.error
        ]
