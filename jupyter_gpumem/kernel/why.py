"""Splitting the driver's figure for this kernel into parts that add up."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from . import cuda
from .frameworks import combined, usage_on
from .frameworks.base import Block, Framework
from .oom import out_of_memory
from .reports import Breakdown, Explanation, Gpu, Part, Usage, bare
from .search import TRACEBACK, VARIABLE, Findings, Root, search
from .sizes import MIB, format_bytes

_MOST_VARIABLES = 12
_RESTART = "only a restart"


def explain(shell: Any, frameworks: list[Framework], gpus: list[Gpu]) -> Explanation:
    findings = search(shell, frameworks)
    by_uuid = {bare(gpu["uuid"]): gpu for gpu in gpus}
    contexts = {device.uuid: device for device in cuda.contexts()}
    devices = []
    for uuid in {**by_uuid, **contexts}:
        gpu, device = by_uuid.get(uuid), contexts.get(uuid)
        own, children = (gpu["own"], gpu["children"]) if gpu else (None, 0)
        if not (device or own or children):
            continue
        found = _found(findings, device.ordinal, frameworks) if device else []
        parts = _balance(found, usage_on(device, frameworks) if device else {}, own)
        parts.append(_part("children", "child processes", children, "", "end those processes"))
        devices.append(
            Breakdown(
                uuid=gpu["uuid"] if gpu else f"GPU-{uuid}",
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


def _part(kind: str, label: str, size: int, detail: str, remedy: str) -> Part:
    return Part(kind=kind, label=label, bytes=size, detail=detail, remedy=remedy)


def _found(findings: Findings, ordinal: int, frameworks: list[Framework]) -> list[Part]:
    """A part for each variable, largest first, and then for each traceback and output."""
    holders: dict[tuple[int, Hashable], list[Root]] = {}
    for root in findings.roots:
        for key in root.blocks:
            holders.setdefault(key, []).append(root)
    sized = []
    for root, owned in findings.owned():
        if blocks := [block for block in owned if block.ordinal == ordinal]:
            sized.append((sum(block.bytes for block in blocks), root, blocks))
    sized.sort(key=lambda entry: -entry[0])
    named = [entry for entry in sized if entry[1].kind == VARIABLE]
    hidden = [entry for entry in sized if entry[1].kind != VARIABLE]

    def describe(size: int, root: Root, blocks: list[Block]) -> Part:
        sharers = [other for block in blocks for other in holders[ordinal, block.key]]
        viewed = sum(
            other.blocks[ordinal, block.key].viewed
            for block in blocks
            for other in holders[ordinal, block.key]
        )
        details = [f"in {len(blocks):,} tensors"] if len(blocks) > 1 else []
        remedy = _remedy(root, sharers, frameworks)
        if size - viewed > MIB and viewed < size / 2:
            details.append(f"a view of {format_bytes(viewed)} that keeps all of its storage")
            remedy = f"replace it with a copy (clone), or {remedy}"
        if any(block.has_graph for block in blocks):
            details.append("keeps an autograd graph alive; store .detach() or .item() instead")
        return _part(root.kind, root.label, size, "; ".join(details), remedy)

    parts = [describe(*entry) for entry in named[:_MOST_VARIABLES]]
    if rest := named[_MOST_VARIABLES:]:
        label, size = f"{len(rest):,} smaller variables", sum(entry[0] for entry in rest)
        parts.append(_part(VARIABLE, label, size, "", "%gpumem free NAME"))
    return parts + [describe(*entry) for entry in hidden]


def _remedy(root: Root, sharers: list[Root], frameworks: list[Framework]) -> str:
    names = list(dict.fromkeys(other.name for other in (root, *sharers) if other.name))
    named = [other.value for other in sharers if other.kind == VARIABLE]
    # An output that is the variable itself goes with the name, and an OOM traceback always goes.
    needs_all = any(
        not out_of_memory(other.value.error, frameworks)
        if other.kind == TRACEBACK
        else not any(other.value is value for value in named)
        for other in dict.fromkeys(sharers)
        if other.kind != VARIABLE
    )
    shown = names if len(names) <= 4 else [*names[:4], "..."]
    return " ".join(["%gpumem free", *(["--all"] if needs_all else []), *shown])


def _balance(found: list[Part], usages: dict[Framework, Usage], own: int | None) -> list[Part]:
    """Add what the search cannot see, and make the sum the driver's figure."""
    allocated = combined(list(usages.values()))["allocated"]
    parts = _within(found, allocated)
    if allocated is not None:
        parts.append(
            _part(
                "unreachable",
                "live, but not reachable by name",
                allocated - sum(part["bytes"] for part in parts),
                "reference cycles, autograd graphs, and what libraries keep, such as workspaces",
                "%gpumem free collects cycles; a graph goes with its tensor",
            )
        )
    hidden_pools = []
    for framework, usage in usages.items():
        if usage["cached"] is None:
            hidden_pools.append(framework.title)
        elif framework.keeps_pool:
            detail = f"free for {framework.title} to reuse, but for nobody else"
            label = f"{framework.title}'s pool"
            parts.append(_part("cache", label, usage["cached"], detail, _RESTART))
        else:
            label = f"{framework.title}'s cache"
            parts.append(_part("cache", label, usage["cached"], "", "%gpumem free"))
    if own is None:
        return parts
    parts = _within(parts, own)
    label, detail = "context and libraries", ""
    if hidden_pools:
        label = f"{' and '.join(hidden_pools)}'s pool, {label}"
        detail = "the framework does not report its pool's size"
    rest = own - sum(part["bytes"] for part in parts)
    return [*parts, _part("context", label, rest, detail, _RESTART)]


def _within(parts: list[Part], total: int | None) -> list[Part]:
    """Cut parts down to a total that a framework's double counting would exceed."""
    if total is not None:
        for part in parts:
            part["bytes"] = min(part["bytes"], total)
            total -= part["bytes"]
    return parts
