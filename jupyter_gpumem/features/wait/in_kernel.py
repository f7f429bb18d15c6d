"""Waiting in a cell, and choosing the GPU that has room."""

from __future__ import annotations

from dataclasses import replace

from ...core import cuda
from ...core.messages import DeviceKey, device_key
from ...core.progress import Progress
from ...core.sizes import parse_duration, parse_size
from ...monitor.local import Local
from ..limit.selection import Selection
from . import waiting


def wait(local: Local, size: str | int, timeout: float | str | None) -> waiting.Room:
    needed, seconds, progress = parse_size(size), parse_duration(timeout), Progress()
    if any(_cached(local).values()):
        local.run("trim")  # two waiters could otherwise wait for each other's cache
    gpus, cached = Selection([]).candidates(local.read_gpus()), _cached(local)
    spare = {gpu["uuid"]: cached.get(device_key(gpu["uuid"]), 0) for gpu in gpus}
    with progress.shown(in_cell=True):
        room = waiting.wait(
            local.monitor(), needed, gpus, timeout=seconds, say=progress.say, spare=spare
        )
    if not cuda.started():
        local.run("use", gpus=room.uuid)
        return replace(room, _advice="This kernel will use it.")
    ordinals = {device.key: device.ordinal for device in cuda.devices()}
    advice = f"Here it is cuda:{ordinals[device_key(room.uuid)]}." if len(ordinals) > 1 else ""
    return replace(room, _advice=advice)


def magic(local: Local, size: str = "", timeout: str | None = None) -> waiting.Room:
    try:
        return wait(local, size, timeout)
    except TimeoutError as error:
        raise ValueError(str(error)) from None
    except KeyboardInterrupt:
        raise ValueError("the wait was interrupted") from None


def _cached(local: Local) -> dict[DeviceKey, int]:
    allocators = local.status()["allocators"]
    return {key: sum(c["cached"] or 0 for c in each.values()) for key, each in allocators.items()}
