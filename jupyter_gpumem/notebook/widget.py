"""The live widget.

Its view talks to the server extension where there is one. Otherwise it sends the same requests
over the comm, and the kernel sends pictures while cells run. Never on a timer while it is idle:
each message counts as activity, and would keep it from being culled.
"""

from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.core.getipython import get_ipython

from ..actions import kill
from ..actions.answers import AGENT_ACTIONS, from_agent
from ..monitor.snapshot import Holder, anonymous, find
from . import api, local

# JupyterLab shows this type as the widget while its kernel lives, and as the table afterwards.
MIME_TYPE = "application/vnd.jupyter-gpumem.watch+json"
_PUSH_SECONDS = 1.0


class _Feed:
    """One thread that keeps widgets current during each cell, and once after it."""

    def __init__(self) -> None:
        self._widgets: set[Watch] = set()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None

    def follow(self, widget: Watch, *, on: bool) -> None:
        shell = get_ipython()
        if not on or getattr(shell, "kernel", None) is None:
            self._widgets.discard(widget)
            return
        self._widgets.add(widget)
        if shell and self._thread is None:
            shell.events.register("pre_run_cell", lambda _: self._wake.set())
            self._wake.set()
            self._thread = threading.Thread(target=self._push, name="gpumem-widget", daemon=True)
            self._thread.start()

    def _push(self) -> None:
        turns = local.session().turns
        while self._wake.wait():
            time.sleep(_PUSH_SECONDS)
            self._wake.clear()
            if turns.busy:
                self._wake.set()
            with contextlib.suppress(Exception):  # it would be printed into the user's cell
                widgets = [widget for widget in list(self._widgets) if widget.comm]
                picture = _picture() if widgets else {}
                for widget in widgets:
                    widget._snapshot = picture


_feed = _Feed()


class Watch(anywidget.AnyWidget):
    _esm = Path(__file__).parent.parent / "static" / "widget.js"
    _css = Path(__file__).parent.parent / "static" / "widget.css"

    # What the view shows where it has no server to ask.
    _snapshot = traitlets.Dict().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(_snapshot=_picture())
        self.on_msg(self._answer)
        # From the start, since a view can say that it has a server only once the cells have run.
        _feed.follow(self, on=True)

    def __repr__(self) -> str:
        return repr(api.snapshot())

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        snapshot = api.snapshot()
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        static = {"text/plain": repr(snapshot), "text/html": snapshot._repr_html_(), MIME_TYPE: {}}
        return data | static, metadata

    def _answer(self, _widget: object, request: dict[str, Any], _buffers: object) -> None:
        if request["action"] == "follow":
            _feed.follow(self, on=request["body"]["on"])
        try:
            reply = _respond(request)
        except (ValueError, kill.RefusedError) as error:
            reply = {"status": "refused", "message": str(error)}
        self.send({"id": request["id"], "reply": reply})


def _picture(*, thorough: bool = False) -> dict[str, Any]:
    snapshot = anonymous(local.monitor().snapshot(thorough=thorough))
    holders = [_as_seen_over_the_comm(holder).to_dict() for holder in snapshot.holders]
    return snapshot.to_dict() | {"holders": holders}


def _as_seen_over_the_comm(holder: Holder) -> Holder:
    if holder.current:
        return holder._replace(actions=AGENT_ACTIONS)
    if holder.kind == "kernel" and not holder.stray and "stop" in holder.actions:
        reason = "its server would start it again; shut it down from its notebook"
        return holder._replace(actions=(), unavailable={"stop": reason})
    return holder


def _respond(request: dict[str, Any]) -> dict[str, Any]:
    action, body = request["action"], request.get("body", {})
    if action in ("snapshot", "follow"):
        return _picture(thorough=body.get("fresh") is True)
    holder = find(local.monitor().snapshot(), request["holder"])
    if holder is None or action not in _as_seen_over_the_comm(holder).actions:
        raise kill.RefusedError("that holder is gone, or is not this kernel's to change")
    if action == "stop":
        bulk = body.get("bulk") is True
        return kill.stop_confirmed(local.monitor(), holder.id, body["pids"], bulk=bulk).to_dict()
    session = local.session()
    if session.turns.busy:  # a subshell, or a cell that awaits
        raise kill.RefusedError("the kernel is busy; try again when the cell ends")
    if action == "free":
        return from_agent(session.free(local.look, everything=body.get("all") is True))
    if action == "limit":
        return from_agent(session.limit(local.look, body["limit"]))
    return from_agent(session.why(local.look))
