"""Which kind of step a failed call, or the arguments of `fit`, are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...capabilities.replaying import IsUsers, StackFrame, Step
from . import trainers
from .loops import Loop
from .names import is_a
from .specs import torch
from .steps import Given

_SECONDS = 1.0  # a late hint costs less than a refusal for a model with many layers


def failed(frames: Sequence[StackFrame], is_users: IsUsers) -> Step:
    return trainers.failed(frames, is_users, _SECONDS) or Loop(frames, is_users, _SECONDS)


def given(arguments: Sequence[Any], is_users: IsUsers) -> Step | None:
    first, batch, optimizer, loss = arguments
    if is_a(first, "transformers", "Trainer"):
        return trainers.Trainer.before_a_run(first, is_users)
    if is_a(first, "lightning", "Trainer"):
        return trainers.Lightning.after_a_run(first, is_users)
    if not isinstance(first, torch.nn.Module):
        return None
    if batch is None:
        raise ValueError("a model needs a batch too, as in gm.fit(model, batch, optimizer, loss)")
    if isinstance(batch, torch.utils.data.DataLoader):
        batch = trainers.largest_batch(batch, batch.batch_size or 1)
    if is_a(first, "lightning", "LightningModule") and optimizer is None and loss is None:
        return trainers.Lightning(first, batch, "training_step", is_users, 10)
    return Given((first, batch, optimizer, loss), is_users)
