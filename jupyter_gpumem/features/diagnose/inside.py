"""The causes within the kernel that failed."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...core import remedies
from ...core.messages import Button, Cause, CauseCode, Remedy, Suspect
from ...core.remedies import listed, typed
from ...core.sizes import MIB, format_bytes
from .situation import SLACK, Situation

_NOUNS = {"optimizer": "optimizer state", "other": "other tensors", "hooks": "hooks' stores"}
_MODEL = ("weights", "gradients", "optimizer")
_REMADE = ("[gradients]", "[activations]")
GROWTH = "%gpumem growth on"


def cause(code: CauseCode, size: float, summary: str, advice: str, remedy: Remedy) -> Cause:
    message = f"{summary}. {advice}".strip()
    return Cause(code=code, bytes=int(size), summary=summary, message=message, **remedy)


def step_bytes(situation: Situation) -> int:
    """The failed call's activations and temporaries."""
    return sum(size for role, size in situation.facts["made"].items() if role not in _MODEL)


def too_large(situation: Situation) -> Cause:
    facts, step = situation.facts, step_bytes(situation)
    made, uses = facts["made"], facts["uses"]
    sizes = {role: made.get(role, 0) + uses.get(role, 0) for role in _MODEL}
    model = sum(sizes.values())
    sizes["other"] = sum(size for role, size in uses.items() if role not in _MODEL)
    shown = [
        f"{_NOUNS.get(role, role)} {format_bytes(size)}"
        for role, size in sizes.items()
        if size >= MIB
    ]
    rest = " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
    beside = f", beside {rest}" if rest else ""
    advice = "Try a smaller batch."
    if made.get("activations", 0) > step / 2 and not facts["trains"]:
        advice = "Try a smaller batch, or no_grad if you are not training."
    if model > 2 * (step + situation.requested):
        advice = "A smaller batch will not be enough: try a smaller model, lower precision or LoRA."
        message = f"the model does not fit: {rest}, and more was needed"
    elif step > situation.requested:
        kind = "activations" if made.get("activations") else "its own tensors"
        message = f"this step does not fit: {kind} {format_bytes(step)} and growing{beside}"
    elif situation.requested:
        whole = ", more than the whole GPU" if situation.requested > situation.total else ""
        message = f"{format_bytes(situation.requested)} was asked for at once{whole or beside}"
    else:
        message = f"this step does not fit{beside}"
    steps = [remedies.step("", "%debug for this error"), *facts["leftovers"]]
    remedy = remedies.from_steps(steps, "then retry with less")
    return cause("too-large", step or situation.requested, message, advice, remedy)


def suspects(situation: Situation) -> Iterator[Cause]:
    """One cause for each code, with the least that would have made the room."""
    notable = situation.capacity / 20
    by_code: dict[CauseCode, list[Suspect]] = {}
    for each in situation.facts["suspects"]:
        if each["code"] == "own-pool" and not each["bytes"]:
            each = Suspect(**{**each, "bytes": situation.uncounted})
        if each["bytes"] >= notable or (
            each["bytes"] >= situation.lacked and not situation.is_mid_step
        ):
            by_code.setdefault(each["code"], []).append(each)
    for code, found in by_code.items():
        if code == "fragmentation":
            yield _fragmentation(found[0])
        elif code == "own-pool":
            yield _pool(found)
        else:
            yield _held(code, found, situation)


def _enough(found: list[Suspect], situation: Situation) -> list[Suspect]:
    if situation.is_mid_step or not situation.requested:
        return found
    needed = situation.lacked + SLACK

    # What loses least, and then the largest, so that as few things as possible go.
    chosen: list[Suspect] = []
    for each in sorted(found, key=lambda each: (_harm(each), -each["bytes"])):
        if sum(one["bytes"] for one in chosen) < needed:
            chosen.append(each)
    for each in chosen[::-1]:  # the last may be enough without the first
        if sum(one["bytes"] for one in chosen) - each["bytes"] >= needed:
            chosen.remove(each)
    return chosen


def _harm(suspect: Suspect) -> int:
    """0 if nothing is lost, 1 if only what the next step makes again, and otherwise 2."""
    lost = [step["path"] or "" for step in suspect["steps"] or () if step["loses"]]
    return max((1 if path.endswith(_REMADE) else 2 for path in lost), default=0)


def _held(code: CauseCode, found: list[Suspect], situation: Situation) -> Cause:
    total = sum(each["bytes"] for each in found)
    chosen = _enough([each for each in found if each["steps"] is not None], situation)
    remedy = remedies.from_steps(step for each in chosen for step in each["steps"] or ())
    shown = chosen or found
    size = format_bytes(sum(each["bytes"] for each in shown))
    since = (f" (since {each['since']})" if each["since"] else "" for each in shown)
    names = listed([each["label"] + cell for each, cell in zip(shown, since, strict=True)], most=3)
    advice = "".join(f" {text}" for text in dict.fromkeys(each["advice"] for each in shown) if text)
    if not chosen:
        summary = f"{size} is held by {names}, which `%gpumem free` cannot release"
        return cause(code, total, summary, "", remedies.make())
    if code == "earlier-error":
        summary = f"an earlier error's traceback still holds {size}"
        advice = f"Run {typed(remedy)}, and then the same call again."
    else:
        unused = "" if advice or code == "library" else ", which this call does not use"
        summary, advice = f"{size} is held by {names}{unused}", f"Run {typed(remedy)}.{advice}"
    return cause(code, total, summary, advice, remedy)


def _fragmentation(found: Suspect) -> Cause:
    start = (
        f"fragmentation: the cache has {format_bytes(found['bytes'])} free, but not in one piece"
    )
    prevent = f"restart and run `{found['line']}` first"
    if found["steps"] is None:
        remedy, advice = remedies.after_restart(found["line"]), f"To prevent it, {prevent}."
    else:
        remedy, start = remedies.from_steps(found["steps"]), f"{start}, pinned by {found['label']}"
        advice = f"Run {typed(remedy)}; to prevent it, {prevent}."
    return cause("fragmentation", found["bytes"], start, advice, remedy)


def _pool(found: list[Suspect]) -> Cause:
    size, names = sum(each["bytes"] for each in found), listed([each["label"] for each in found])
    summary = f"{names} in this kernel keeps {format_bytes(size)} that it does not use"
    remedy = remedies.after_restart(GROWTH, "after a restart")
    return cause("own-pool", size, summary, f"Restart, and run `{GROWTH}` first.", remedy)


def _in_a_new_kernel(code: CauseCode, room: int, summary: str, line: str) -> Cause:
    advice = f"Restart, and run `{line}` first, in place of any line that sets a limit."
    return cause(code, room, summary, advice, remedies.after_restart(line, "after a restart"))


def cap(situation: Situation, *, room: int) -> Cause:
    """The allocator stopped although the GPU has, or could have, `room` more to give it."""
    facts = situation.facts
    title, fixed = facts["framework"], facts["fixed_at_start"]
    free = f"the GPU has {format_bytes(situation.free)} free"
    if not situation.gpu_had_room:
        free = "that would stop the retry too"
    if not facts["cap_is_ours"]:
        share = f" of {format_bytes(facts['cap'])}" if facts["cap"] else ""
        line = facts["uncap"]
        if fixed:
            summary = f"{title} stopped at its own share{share}, and {free}"
            return _in_a_new_kernel("own-pool", room, summary, line)
        summary = f"{title} has a cap{share} that gpumem did not set, and {free}"
        return cause("own-limit", room, summary, f"Run `{line}`.", remedies.make(line))
    most = min(situation.reserved + room, situation.total)
    open_ended = situation.is_mid_step or fixed or any(each["advice"] for each in facts["suspects"])
    wanted = (
        most
        if open_ended
        else min(most, 1.1 * (situation.reserved + situation.requested) + 100 * MIB)
    )
    limit = (
        f"{math.floor(wanted / (1 << 30) * 10) / 10:g}GB"
        if wanted > 2 << 30
        else f"{int(wanted / MIB)}MB"
    )
    line = f"%gpumem limit {limit}"
    summary = f"your own limit of {format_bytes(facts['cap'])} was reached, and {free}"
    if fixed:
        return _in_a_new_kernel("own-limit", room, summary, line)
    button = Button(command="limit", holder=None, body={"limit": limit})
    return cause("own-limit", room, summary, f"Run `{line}`.", remedies.make(line, button=button))
