"""The REST routes. Each one parses, checks permission, delegates and serialises."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from ..actions.kill import RefusedError
from ..kernel.sizes import parse_limit
from ..monitor.snapshot import Holder, anonymous, find

if TYPE_CHECKING:
    from .app import GpumemApp

_READ_ONLY = "this server's GPU panel is read-only"
_NOT_PERMITTED = "you are not permitted to do this"

_Method = TypeVar("_Method", bound=Callable[..., Awaitable[None]])


def _needs(action: str) -> Callable[[_Method], _Method]:
    """Require a logged-in user whom the server's authorizer allows this on kernels."""

    def guard(method: _Method) -> _Method:
        return cast("_Method", web.authenticated(authorized(action=action)(method)))

    return guard


class _Refusal(web.HTTPError):
    """An error whose message goes to the client as it is, and never through a format string."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(status_code)
        self.message = message


class _Handler(APIHandler):
    auth_resource = "kernels"

    def initialize(self, app: GpumemApp) -> None:
        self.app = app

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, None))[1]
        if isinstance(error, _Refusal):
            self.finish({"status": "refused", "message": error.message})
        else:
            super().write_error(status_code, **kwargs)

    async def permitted(self, action: str) -> bool:
        answer = self.authorizer.is_authorized(self, self.current_user, action, self.auth_resource)
        return bool(await ensure_async(answer))

    def denial(self, holder: Holder, action: str, granted: set[str]) -> str | None:
        """Why this user may not do to a holder what the server could."""
        if self.app.read_only and action != "why":
            return _READ_ONLY
        needed = {"write"} if action in ("restart", "stop") else {"execute"}
        if not self.app.kernels.is_ours(holder):  # so it takes a signal
            needed.add("execute")
        return None if needed <= granted else _NOT_PERMITTED

    async def granted(self) -> set[str]:
        return {action for action in ("write", "execute") if await self.permitted(action)}


class SnapshotHandler(_Handler):
    _track_activity = False  # an open panel must not keep the server from being culled

    @_needs("read")
    async def get(self) -> None:
        snapshot = await self.app.kernels.snapshot(thorough=self.get_argument("fresh", "") == "1")
        snapshot = replace(snapshot, problems=(*snapshot.problems, *self.app.problems))
        if self.app.hide_other_users:
            snapshot = anonymous(snapshot)
        granted, deferred = await self.granted(), self.app.actions.deferred(snapshot)
        holders = [
            self._as_permitted(holder, granted).to_dict() | {"deferred": deferred.get(holder.id)}
            for holder in snapshot.holders
        ]
        self.set_header("Cache-Control", "no-store")
        self.finish(replace(snapshot, holders=()).to_dict() | {"holders": holders})

    def _as_permitted(self, holder: Holder, granted: set[str]) -> Holder:
        holder = self.app.kernels.with_actions(holder)
        denials = {
            each: why for each in holder.actions if (why := self.denial(holder, each, granted))
        }
        if not denials:
            return holder
        actions = tuple(action for action in holder.actions if action not in denials)
        return holder._replace(actions=actions, unavailable={**holder.unavailable, **denials})


class _ActionHandler(_Handler):
    def body(self) -> dict[str, Any]:
        try:
            body = json.loads(self.request.body or "{}")
        except (ValueError, RecursionError) as error:
            raise _Refusal(400, f"the body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise _Refusal(400, "the body must be a JSON object")
        return body

    def flag(self, name: str) -> bool:
        value = self.body().get(name, False)
        if not isinstance(value, bool):
            raise _Refusal(400, f'"{name}" must be true or false')
        return value

    async def holder(self, holder_id: str, action: str) -> Holder:
        ending = action in ("restart", "stop")
        holder = find(await self.app.kernels.snapshot(fresh=True, thorough=ending), holder_id)
        if holder is None:
            raise _Refusal(404, "that holder is gone; it has ended or been restarted")
        holder = self.app.kernels.with_actions(holder)
        if reason := self.denial(holder, action, await self.granted()):
            raise _Refusal(403, reason)
        if action not in holder.actions:
            reason = holder.unavailable.get(action, "this is not one of this server's kernels")
            raise _Refusal(403, reason)
        return holder

    async def answer(self, work: Awaitable[dict[str, Any]]) -> None:
        try:
            answer = await work
        except RefusedError as error:
            raise _Refusal(409, str(error)) from None
        self.set_status({"done": 200, "queued": 202}.get(answer["status"], 422))
        self.finish(answer)


class WhyHandler(_ActionHandler):
    _track_activity = False  # an expanded row asks again by itself

    @_needs("execute")
    async def get(self, holder_id: str) -> None:
        await self.answer(self.app.actions.run(await self.holder(holder_id, "why"), "why"))


class FreeHandler(_ActionHandler):
    @_needs("execute")
    async def post(self, holder_id: str) -> None:
        everything = self.flag("all")
        holder = await self.holder(holder_id, "free")
        await self.answer(self.app.actions.run(holder, "free", all=everything))


class LimitHandler(_ActionHandler):
    @_needs("execute")
    async def post(self, holder_id: str) -> None:
        limit = self.body().get("limit")
        try:
            parse_limit(limit)
        except ValueError as error:
            raise _Refusal(400, str(error)) from None
        holder = await self.holder(holder_id, "limit")
        await self.answer(self.app.actions.run(holder, "limit", limit=limit))


class EndHandler(_ActionHandler):
    @_needs("write")
    async def post(self, holder_id: str, action: str) -> None:
        pids, bulk = self.body().get("pids"), self.flag("bulk")
        if not isinstance(pids, list) or any(type(pid) is not int for pid in pids):
            raise _Refusal(400, '"pids" must list the pids that the user confirmed')
        holder = await self.holder(holder_id, action)
        if not set(holder.pids) <= set(pids):
            raise _Refusal(409, "its processes have changed since you confirmed")
        if action == "restart":
            await self.answer(self.app.actions.restart(holder))
        else:
            await self.answer(self.app.actions.stop(holder, pids, bulk=bulk))


class UnknownHandler(_Handler):
    _track_activity = False

    @_needs("read")
    async def get(self) -> None:
        raise _Refusal(404, "there is no such route")

    post = get


_HOLDER = r"/gpumem/holders/([^/]+)"
ROUTES = [
    (r"/gpumem/snapshot", SnapshotHandler),
    (rf"{_HOLDER}/why", WhyHandler),
    (rf"{_HOLDER}/free", FreeHandler),
    (rf"{_HOLDER}/limit", LimitHandler),
    (rf"{_HOLDER}/(restart|stop)", EndHandler),
    (r"/gpumem/.*", UnknownHandler),
]
