"""What all steps share, and the step that is given as a model, a batch, an optimizer and a loss."""

from __future__ import annotations

import inspect
import weakref
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ....core import introspect
from ....core.blueprint import Shared
from ....core.stand_ins import Absent, CannotReplayError
from ...capabilities.replaying import Change, IsUsers, Step, Trial
from . import checkpointing, specs
from .names import path_to
from .specs import torch

if TYPE_CHECKING:
    from .runs import Run

AUTOCAST = 'with torch.autocast("cuda", torch.bfloat16):'


class TorchStep(Step):
    moves_to_gpu = False  # whether its model and batch are to be put on the GPU first
    passes: int | None = None

    def __init__(
        self,
        state: object,
        inputs: object,
        is_users: IsUsers,
        seconds: float,
        batch: int | None = None,
        left_out: Iterable[object] = (),
    ) -> None:
        """Without a `batch`, it is the first dimension of the inputs."""
        self.state, modules = specs.blueprint(state, is_users, left_out, seconds)
        self.inputs, _ = specs.blueprint(inputs, is_users, (), seconds)
        chosen = checkpointing.choose(modules)
        self._checkpointable = None if chosen is None else weakref.ref(chosen)
        given = [each for each in specs.specs_in(self.inputs) if each.shape]
        if not (given or batch):
            raise CannotReplayError("no batch was found among its inputs")
        self.batch = batch or given[0].shape[0]
        largest = max(
            given, key=lambda each: each.storage.bytes * (not each.is_slice), default=None
        )
        tokens = [each for each in given if specs.is_tokens(each) and self.batch == each.shape[0]]
        self.tokens = tokens[0].shape[1] if tokens else 0
        self.shapes = f"at {self.tokens:,} tokens" if tokens else ""
        if largest and not (tokens and len(largest.shape) == 2):
            self.describe(largest.shape)
        on_gpu = [each.storage.device for each in specs.specs_in(self.state) + given]
        self._ordinals = {device.index for device in on_gpu if device.type == "cuda"}
        shared = [each.value for each in self.state.table if type(each) is Shared]
        self._classes = [
            each for each in shared if type(each) is not Absent and isinstance(each, type)
        ]

    def describe(self, shape: Iterable[int]) -> None:
        sample = list(shape)
        if self.batch in sample:
            sample.remove(self.batch)
        self.shapes = f"for samples of shape {tuple(sample)}" if sample else ""

    @property
    def ordinal(self) -> int:
        if len(self._ordinals) > 1:
            raise CannotReplayError("it uses several GPUs")
        return int(next(iter(self._ordinals), None) or 0)

    @abstractmethod
    def run(self, state: Any, run: Run) -> None: ...

    def start(self) -> None:
        if not torch.cuda.is_available():
            raise ValueError("PyTorch sees no GPU here; `%gpumem doctor` says why")
        try:
            torch.cuda.synchronize(self.ordinal)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"PyTorch cannot start on the GPU: {reason}") from None

    # What follows needs PyTorch's fake tensors, which take a while to import.
    def trial(
        self, changes: Collection[Change], released: Collection[int], cap: int | None, taken: int
    ) -> Trial:
        from .runs import Replay

        return Replay(self, changes, released, cap, taken)

    def check(self, batch: int) -> bool:
        from .runs import check

        return check(self, batch)

    def tidy(self) -> None:
        from .strays import sweep

        sweep()

    def code(self, variables: Mapping[str, Any]) -> dict[Change, str]:
        """How each change is made in this kind of step."""
        model = self._checkpointable and self._checkpointable()
        path = path_to(model, variables) or "model"
        return {
            "accumulation": "",
            "bf16": AUTOCAST,
            "checkpointing": f"{path}.{checkpointing.name(model, '_enable')}()",
            "sequence": f"max_length={self.tokens // 2}",
            "optimizer": "fused=True",
        }

    def changes(self, variables: Mapping[str, Any]) -> dict[Change, str]:
        weights = [each for each in specs.specs_in(self.state) if each.is_parameter]
        adams = (torch.optim.Adam, torch.optim.AdamW)
        applies = {
            "accumulation": self.trains,
            "bf16": torch.cuda.get_device_capability(self.ordinal)[0] >= 8
            and any(each.dtype == torch.float32 for each in weights),
            "checkpointing": self.trains and self._checkpointable is not None,
            "sequence": bool(self.tokens),
            "optimizer": self.trains and any(issubclass(cls, adams) for cls in self._classes),
        }
        return {change: code for change, code in self.code(variables).items() if applies[change]}

    def accumulating(self, batch: int, steps: int) -> str:
        return f"step() and zero_grad() after every {steps} batches"


def unwrapped(optimizer: Any) -> Any:
    """PyTorch's own optimizer, where accelerate has wrapped it."""
    return vars(optimizer).get("optimizer", optimizer)


class Given(TorchStep):
    moves_to_gpu = True

    def __init__(self, given: tuple[Any, Any, Any, Any], is_users: IsUsers) -> None:
        model, batch, optimizer, loss = given
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise ValueError(f"fit takes an optimizer, not a {introspect.class_name(optimizer)}")
        if loss is not None and not callable(loss):
            raise ValueError("fit takes the loss as a function, as in loss=nn.CrossEntropyLoss()")
        self.trains = optimizer is not None or loss is not None
        super().__init__((model, optimizer, loss), batch, is_users, 10)

    def run(self, state: Any, run: Run) -> None:
        model, optimizer, loss = state
        while True:
            batch = run.batch()
            model.zero_grad()
            # A loop's variables keep the last pass's output until the next one replaces it.
            with torch.set_grad_enabled(self.trains), run.autocast():
                output, rest = _forward(model, batch, loss)
                value = _loss(output, rest, loss) if self.trains else None
            if value is not None:
                value.backward()
            if optimizer is not None:
                optimizer.step()
            run.end_pass()


def _takes_a_target(loss: Any) -> bool:
    function = loss.forward if isinstance(loss, torch.nn.Module) else loss
    is_readable = loss is not None and not inspect.isbuiltin(function)
    parameters = inspect.signature(function).parameters.values() if is_readable else ()
    return sum(each.default is each.empty for each in parameters) > 1


def _forward(model: Any, batch: Any, loss: Any) -> tuple[Any, list[Any]]:
    """The model's output, and what the loss takes beside it."""
    has_target = _takes_a_target(loss)
    if isinstance(batch, Mapping):
        return model(**batch), [batch] * has_target
    if isinstance(batch, (list, tuple)):
        return (model(*batch[:-1]), [batch[-1]]) if has_target else (model(*batch), [])
    return model(batch), [batch] * has_target


def _loss(output: Any, rest: list[Any], loss: Any) -> Any:
    value = loss(output, *rest) if loss else getattr(output, "loss", output)
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        raise CannotReplayError("it has no loss: give the function that makes one number, as loss=")
    return value
