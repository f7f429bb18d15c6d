"""How far a failed call had come through a PyTorch model, and what it had yet to allocate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...core import introspect
from ...core.messages import Role
from .. import models
from ..capabilities.errors import Pass
from . import autograd

# By a part of the optimizer's name: its state and its step's temporaries, in copies of weights.
_OPTIMIZERS = {"8bit": (0.5, 0), "Adam": (2, 1), "Adadelta": (2, 2), "RMSprop": (1, 1)}
_OPTIMIZERS |= {"Adagrad": (1, 1), "Lion": (1, 0)}


def read(
    torch: Any, frames: Sequence[tuple[str, Mapping[str, Any]]], objects: Iterable[object]
) -> Pass:
    def depths(name: str, cls: type = object) -> list[int]:
        named = (n for n, (function, _) in enumerate(frames) if function == name)
        return [n for n in named if introspect.is_subclass(type(frames[n][1].get("self")), (cls,))]

    def contents(depth: int) -> list[Any]:
        model = models.describe(frames[depth][1]["self"])
        return list(_tensors(torch, model.contents if model else []))

    if moving := depths("_apply", torch.nn.Module):
        on_host = [each for each in contents(moving[0]) if each.device.type == "cpu"]
        return Pass(moving[0], missing={"weights": _bytes(on_host)})
    forward = depths("_call_impl", torch.nn.Module)
    later = depths("backward") or depths("step", torch.optim.Optimizer)[-1:]
    if not (forward or later):
        return Pass()
    weights, shape, done = [], (), None
    if forward:
        weights = [each for each in contents(forward[0]) if each.requires_grad]
        given = [frames[forward[0]][1].get(name) for name in ("args", "kwargs")]
        shape = next((tuple(each.shape) for each in _tensors(torch, given) if each.dim()), ())
        held = _tensors(torch, [v for _, names in frames[forward[0] :] for v in names.values()])
        nodes: dict[int, object] = {}
        in_graph = {id(kept) for each in held for kept in autograd.kept_by(each, nodes)}
        if count := sum(id(each) in in_graph for each in weights):
            done = (count + 2) / (len(weights) + 2)  # with the layer that failed
    optimizers = _optimizers(torch, objects, weights)
    trains = bool(depths("backward") or (later and not forward) or (done and optimizers))
    missing, temporary = _missing(torch, optimizers, weights) if trains or done else ({}, 0)
    return Pass((forward or later)[0], shape, done, trains, missing, temporary, bool(forward))


def _tensors(torch: Any, values: Iterable[Any], depth: int = 3) -> Iterator[Any]:
    for value in values:
        if introspect.is_subclass(type(value), (torch.Tensor,)):
            yield value
        elif depth and introspect.is_subclass(type(value), (dict,)):
            yield from _tensors(torch, list(dict.values(value))[:100], depth - 1)
        elif depth and type(value) in (list, tuple):
            yield from _tensors(torch, value[:100], depth - 1)


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(each.numel() * each.element_size() for each in {id(t): t for t in tensors}.values())


def _parameters(optimizer: Any) -> list[Any]:
    groups = vars(optimizer).get("param_groups", ())
    return [each for group in groups for each in group["params"] if each.requires_grad]


def _optimizers(torch: Any, objects: Iterable[Any], weights: list[Any]) -> list[Any]:
    """Those of this model. Where the model is not known, those that have not stepped yet."""
    found = [
        each for each in objects if introspect.is_subclass(type(each), (torch.optim.Optimizer,))
    ]
    found = [each for each in found if "state" in vars(each)]  # and is no wrapper
    if weights:
        own = set(map(id, weights))
        return [each for each in found if not own.isdisjoint(map(id, _parameters(each)))]
    return found if len(found) == 1 else [o for o in found if len(o.state) < len(_parameters(o))]


def _missing(torch: Any, optimizers: list[Any], weights: list[Any]) -> tuple[dict[Role, int], int]:
    trained = [each for optimizer in optimizers for each in _parameters(optimizer)] or weights
    state = temporary = 0.0
    for optimizer in optimizers:
        name, parameters = introspect.class_name(optimizer), _parameters(optimizer)
        plain = (int(bool(optimizer.defaults.get("momentum"))), 0)
        copies, spare = next((n for part, n in _OPTIMIZERS.items() if part in name), plain)
        made = _tensors(torch, [dict.get(optimizer.state, each) for each in parameters])
        state += max(0, copies * _bytes(parameters) - _bytes(made))
        temporary += 0 if optimizer.defaults.get("fused") else spare * _bytes(parameters)
    gradients = _bytes(each for each in trained if each.grad is None)
    return {"gradients": gradients, "optimizer": int(state)}, int(temporary)
