"""Splitting the driver's figure for this kernel into parts that add up."""

from __future__ import annotations

from .. import cuda
from ..context import Context
from ..frameworks import counters_on
from ..frameworks.base import Block, Framework
from ..protocol import Breakdown, Explanation, Part, PartKind, by_key, combined
from ..sizes import MIB, format_bytes
from .oom import out_of_memory
from .search import OUTPUT, TRACEBACK, VARIABLE, Findings, Key, Root, search

_MOST_ROWS = 12  # of each kind
_SUMMARIES: dict[PartKind, tuple[str, str]] = {
    VARIABLE: ("variables", "%gpumem free NAME"),
    TRACEBACK: ("tracebacks", "%gpumem free --all"),
    OUTPUT: ("outputs", "%gpumem free --all"),
}
_RESTART = "only a restart"


def explain(context: Context) -> Explanation:
    shell, frameworks, gpus = context.shell, context.frameworks, by_key(context.read_gpus())
    findings = search(shell, frameworks)
    contexts = {device.key: device for device in cuda.contexts()}
    devices = []
    for key in {**gpus, **contexts}:
        gpu, device = gpus.get(key), contexts.get(key)
        own, children = (gpu["own"], gpu["children"]) if gpu else (None, 0)
        if not (device or own or children):
            continue
        found = _found(findings, device.ordinal, frameworks) if device else []
        parts = _balance(found, device, frameworks, own)
        parts.append(_part("children", "child processes", children, "", "end those processes"))
        devices.append(
            Breakdown(
                uuid=gpu["uuid"] if gpu else f"GPU-{key}",
                index=gpu["index"] if gpu else None,
                bytes=None if own is None else own + children,
                parts=[part for part in parts if part["bytes"]],
            )
        )
    notes = findings.notes()
    if not devices:
        notes.append("This kernel holds no GPU memory.")
    elif any(device["bytes"] is None for device in devices):
        notes.append("The driver gives no figure for this kernel, so the context is left out.")
    return Explanation(devices=devices, notes=notes)


def _part(kind: PartKind, label: str, size: int, detail: str, remedy: str) -> Part:
    return Part(kind=kind, label=label, bytes=size, detail=detail, remedy=remedy)


def _found(findings: Findings, ordinal: int, frameworks: list[Framework]) -> list[Part]:
    """A part for each variable, largest first, and then for each traceback and output."""
    holders: dict[Key, list[Root]] = {}
    for root in findings.roots:
        for key in root.blocks:
            holders.setdefault(key, []).append(root)
    sized = []
    for root, owned in findings.owned():
        if blocks := [block for block in owned if block.ordinal == ordinal]:
            sized.append((sum(block.bytes for block in blocks), root, blocks))
    sized.sort(key=lambda entry: -entry[0])

    def describe(size: int, root: Root, blocks: list[Block]) -> Part:
        keys = [(ordinal, block.key) for block in blocks]
        sharers = list(dict.fromkeys(other for key in keys for other in holders[key]))
        viewed = sum(other.blocks[key].viewed for key in keys for other in holders[key])
        details = [f"in {len(blocks):,} tensors"] if len(blocks) > 1 else []
        command, comments = _remedy(sharers, frameworks)
        if root.pool:
            comments.append(f"returns it only to {root.pool}'s pool")
        if size - viewed > MIB and viewed < size / 2:
            details.append(f"a view of {format_bytes(viewed)} that keeps all of its storage")
            comments.append("or keep a copy (clone) in place of the view")
        if root.has_graph and root.kind == VARIABLE:
            details.append("keeps an autograd graph alive; store .detach() or .item() instead")
        remedy = f"{command}  # {'; '.join(comments)}" if comments else command
        return _part(root.kind, root.label, size, "; ".join(details), remedy)

    parts = []
    for kind, (plural, remedy) in _SUMMARIES.items():
        entries = [entry for entry in sized if entry[1].kind == kind]
        # However small, a tensor with a graph can be what holds the unreachable part.
        graphs = [entry for entry in entries[_MOST_ROWS:] if entry[1].has_graph][:_MOST_ROWS]
        shown = [describe(*entry) for entry in entries[:_MOST_ROWS] + graphs]
        parts += shown
        if count := len(entries) - len(shown):
            size = sum(entry[0] for entry in entries) - sum(part["bytes"] for part in shown)
            parts.append(_part(kind, f"{count:,} smaller {plural}", size, "", remedy))
    return parts


def _remedy(holders: list[Root], frameworks: list[Framework]) -> tuple[str, list[str]]:
    """The command that lets go of memory in every place that holds it, and comments on it."""
    names = list(dict.fromkeys(root.name for root in holders if root.name))
    named = {id(root.value) for root in holders if root.kind == VARIABLE}
    # An output that is the variable itself goes with the name, and an OOM traceback always goes.
    needs_all = any(
        not out_of_memory(root.value.error, frameworks)
        if root.kind == TRACEBACK
        else id(root.value) not in named
        for root in holders
    )
    words = ["%gpumem free", *(["--all"] if needs_all else []), *names[:_MOST_ROWS]]
    more = len(names) - _MOST_ROWS
    return " ".join(words), [f"{more:,} more variables share it"] if more > 0 else []


def _balance(
    found: list[Part], device: cuda.Device | None, frameworks: list[Framework], own: int | None
) -> list[Part]:
    """Add what the search cannot see, and make the sum the driver's figure."""
    allocators = counters_on(device, frameworks) if device else {}
    allocated = combined(allocators.values())["allocated"]
    parts = _within(found, allocated)
    unreachable = (allocated or 0) - sum(part["bytes"] for part in parts)
    if unreachable >= MIB:
        detail = "reference cycles, what libraries keep, and rounding, which goes with its tensors"
        remedy = "%gpumem free  # for cycles; what a library keeps may take a restart"
        label = "live, but not reachable by name"
        parts.append(_part("unreachable", label, unreachable, detail, remedy))
    hidden_pools = []
    for framework, counters in allocators.items():
        if counters["cached"] is None:
            hidden_pools.append(f"{framework.title}'s pool")
        elif device:
            parts += _cache(framework, device, counters["cached"])
    if own is None:
        return parts
    parts = _within(parts, own)
    label = ", ".join([*hidden_pools, "context and libraries"])
    detail = "the framework does not report its pool's size" if hidden_pools else ""
    rest = own - sum(part["bytes"] for part in parts)
    return [*parts, _part("context", label, rest, detail, _RESTART)]


def _cache(framework: Framework, device: cuda.Device, cached: int) -> list[Part]:
    title = framework.title
    if framework.keeps_pool:
        detail = f"free for {title} to reuse, but for nobody else"
        return [_part("cache", f"{title}'s pool", cached, detail, _RESTART)]
    stranded = min(cached, framework.stranded(device))
    return [
        _part("cache", f"{title}'s cache", cached - stranded, "", "%gpumem free"),
        _part(
            "cache",
            f"{title}'s cache, between live tensors",
            stranded,
            f"{title} can reuse it, but gives back only whole segments",
            "delete the tensors beside it, or restart",
        ),
    ]


def _within(parts: list[Part], total: int | None) -> list[Part]:
    """Cut parts down to a total that a framework's double counting would exceed."""
    if total is not None:
        for part in parts:
            part["bytes"] = min(part["bytes"], total)
            total -= part["bytes"]
    return parts
