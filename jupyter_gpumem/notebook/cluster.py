"""The GPUs of a Dask cluster's workers, through the user's own client.

A command that takes `--on` has a function of its name here.
"""

from __future__ import annotations

import contextlib
import gc
import re
import socket
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

from ..core import html, text
from ..core.folder import runtime_folder
from ..core.sizes import parse_limit
from ..core.threads import start_thread
from ..features.free.result import Release, release
from ..features.limit.result import Setting, setting
from ..monitor.snapshot import Snapshot, anonymous
from ..monitor.text import Shown, notices, sections
from . import local

_SECONDS = 15.0  # a worker's first look wakes its driver
_REMEMBERED_SECONDS = 3600.0
_PLUGIN = "jupyter-gpumem-limit"
_names: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()  # by address
# Each client's limits since its last `off`, newest first.
_amounts: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, repr=False)
class Cluster:
    workers: dict[str, Any]  # by name: what the same call returns in that worker
    problems: dict[str, str]  # by name: why a worker has no result
    machines: dict[str, Shown] = field(default_factory=dict)
    _notes: tuple[str, ...] = ()
    _is_refused: bool = False  # a worker has called the arguments wrong, and none has taken them

    def _sections(self) -> list[text.Section]:
        found: list[text.Section] = []
        for name, snapshot in self.machines.items():
            found += (each._replace(title=f"{name}: {each.title}") for each in sections(snapshot))
            found += (text.Section(f"{name}:", each, []) for each in notices(snapshot))
        rows = [text.Row(f"worker {name}", "", reason) for name, reason in self.problems.items()]
        for name, result in () if self.machines else self.workers.items():
            first, *rest = repr(result).splitlines()
            rows.append(text.Row(f"worker {name}", "", first, tuple(map(str.strip, rest))))
        return found + [text.Section("Workers", "", sorted(rows))] * bool(rows)

    def _trailing(self) -> list[str]:
        return ["The cluster has no workers."] * (not (self.workers or self.problems)) + [
            *self._notes
        ]

    def __repr__(self) -> str:
        return text.table([], self._sections(), self._trailing())

    def _repr_html_(self) -> str:
        return html.table([], self._sections(), self._trailing())


# These three run in a worker, which imports them by name.


def _look() -> tuple[tuple[str, str], Snapshot]:
    place = socket.gethostname(), ""
    with contextlib.suppress(OSError):  # containers can share a host's name
        place = place[0], str(runtime_folder())
    return place, anonymous(local.snapshot(thorough=True))


def _limit(amount: object) -> Setting | ValueError:
    try:
        return setting(local.run("limit", limit=amount))
    except ValueError as refusal:  # Dask would log its traceback, which a local cluster shows
        return refusal.with_traceback(None)


def _release() -> Release:
    gc.collect()
    return release(local.run("trim"))


def _in_a_thread(work: Callable[[], object]) -> Future[Any]:
    """Dask's own calls wait for ever for a worker that hangs."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    start_thread("gpumem-cluster", run)
    return outcome


def _check(client: Any) -> None:
    if not all(hasattr(type(client), name) for name in ("run", "scheduler_info", "get_events")):
        raise ValueError(f"on takes a Dask client, not a {type(client).__name__}")
    if client.status != "running" or client.asynchronous:
        raise ValueError("that Dask client is closed, or is asynchronous")


def _roll_call(client: Any) -> tuple[dict[str, str], dict[str, str]]:
    """The names of the workers by address, and what became of those that have died."""
    _check(client)
    asking = _in_a_thread(lambda: (client.scheduler_info(n_workers=-1), client.get_events("all")))
    if not wait([asking], _SECONDS).done or asking.exception():
        raise ValueError("the Dask scheduler is not answering")
    info, events = asking.result()
    living = {address: str(each["name"]) for address, each in info["workers"].items()}
    known = _names[client] = _names.get(client, {}) | living
    dead = {
        known.get(event["worker"], event["worker"]): "it has died, and left the cluster"
        for when, event in events
        if event.get("action") == "remove-worker" and not event.get("expected", True)
        if time.time() - when < _REMEMBERED_SECONDS
    }
    return living, {name: why for name, why in dead.items() if name not in living.values()}


def _on_each(client: Any, work: Callable[..., object], *arguments: object) -> Cluster:
    living, problems = _roll_call(client)

    def ask(address: str) -> Future[Any]:
        options = {"workers": [address], "on_error": "return"}
        return _in_a_thread(lambda: client.run(work, *arguments, **options)[address])

    asked, answers = (
        {living[each]: ask(each) for each in sorted(living, key=living.__getitem__)},
        {},
    )
    wait(asked.values(), _SECONDS)
    refusals = 0
    for name, future in asked.items():
        answer = (future.exception() or future.result()) if future.done() else TimeoutError()
        if isinstance(answer, BaseException):
            problems[name] = _reason(answer)
            refusals += isinstance(answer, ValueError)
        else:
            answers[name] = answer
    return Cluster(answers, problems, _is_refused=bool(refusals and not answers))


def _reason(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return f"it did not answer in {_SECONDS:.0f} s, and may do this when it wakes"
    if re.search(r"(No module named|Can't get attribute).*jupyter_gpumem", str(error)):
        return "its environment lacks jupyter_gpumem, or has another release"
    if isinstance(error, OSError):
        return "it cannot be reached, and has probably died"
    return str(error) if isinstance(error, ValueError) else repr(error)


def snapshot(client: Any) -> Cluster:
    found = _on_each(client, _look)
    groups: dict[object, dict[str, Snapshot]] = {}
    for name, (place, seen) in found.workers.items():
        groups.setdefault((*place, *(each.uuid for each in seen.devices)), {})[name] = seen
    hosts = [found.workers[next(iter(group))][0][0] for group in groups.values()]
    machines = {
        host if hosts.count(host) == 1 else f"{host} (worker {next(iter(group))})": _merged(group)
        for host, group in zip(hosts, groups.values(), strict=True)
    }
    workers = {
        name: each
        for each, group in zip(machines.values(), groups.values(), strict=True)
        for name in group
    }
    return Cluster(workers, found.problems, machines)


def _merged(seen: Mapping[str, Snapshot]) -> Shown:
    """One machine's picture. Each worker alone knows its own counters."""
    own = [
        holder._replace(name=f"worker {name}", current=False, state=None)
        for name, each in seen.items()
        for holder in each.holders
        if holder.current
    ]
    first, pids = next(iter(seen.values())), {pid for each in own for pid in each.pids}
    others = (each for each in first.holders if pids.isdisjoint(each.pids))
    return Shown(**vars(replace(first, holders=(*own, *others))))


def limit(client: Any, limit: object = None, *, children: bool) -> Cluster:
    if children:
        raise ValueError("--children and --on do not go together")
    _check(client)
    if limit is None:
        return _on_each(client, _limit, None)
    parsed = parse_limit(limit)
    found = _on_each(client, _limit, limit)
    if found._is_refused:
        return replace(found, _notes=("Nothing was changed, also for workers that join later.",))
    earlier = _amounts.get(client, [])
    amounts = _amounts[client] = list(dict.fromkeys([str(parsed), *earlier])) if parsed else []
    # The scheduler keeps a plugin before it tells the workers, so one that hangs does no harm.
    if parsed:
        telling = _in_a_thread(lambda: client.register_plugin(_plugin(amounts), name=_PLUGIN))
    else:
        telling = _in_a_thread(lambda: client.unregister_worker_plugin(_PLUGIN))
    wait([telling], 1 if found.problems else _SECONDS)
    note = "Workers that join later get this limit too."
    if parsed and telling.done() and not found.problems and (error := telling.exception()):
        note = f"Workers that join later will not get this limit: {error!r}"
    return Cluster(found.workers, found.problems, _notes=(note,) if parsed else ())


def _plugin(amounts: list[str]) -> object:
    """A worker whose GPU is too small for the newest limit gets the one before it."""
    from distributed import WorkerPlugin

    # A local class is sent by value, so that a worker without this package can still join.
    class Limit(WorkerPlugin):  # type: ignore[misc]
        def setup(self, worker: object) -> None:
            for amount in amounts:
                with contextlib.suppress(ImportError, ValueError):
                    __import__("jupyter_gpumem").limit(amount)
                    return

    return Limit()


def free(client: Any, names: Sequence[str], *, all: bool, keep: bool = False) -> Cluster:
    if names or all or keep:
        raise ValueError("workers have no variables or outputs, so --on takes nothing else")
    return _on_each(client, _release)
