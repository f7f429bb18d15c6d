"""The steps of transformers' Trainer and `generate`, and of Lightning."""

from __future__ import annotations

import copy
import importlib
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ....core import quarantine
from ....core.stand_ins import CannotReplayError, Silent
from ...capabilities.replaying import Change, IsUsers, Prerequisite, StackFrame
from . import checkpointing, specs
from .names import is_a, path_to
from .specs import torch
from .steps import TorchStep, unwrapped

if TYPE_CHECKING:
    from .runs import Run

_SAMPLES = 512  # how many a look at the data set reads
_LIGHTNING_STEPS = ("validation_step", "test_step", "predict_step")


def largest_batch(batches: Iterable[Any], size: int) -> Any:
    """The largest of the first batches. Reading them draws no random numbers."""
    from .fakes import tensors_in

    def bytes_of(batch: Any) -> int:
        return sum(
            each.nbytes for each in tensors_in(dict(batch) if hasattr(batch, "keys") else batch)
        )

    with torch.random.fork_rng([]), quarantine.random_states():
        found = max(itertools.islice(batches, 1 + _SAMPLES // size), key=bytes_of, default=None)
    if found is None:
        raise CannotReplayError("its data set is empty")
    return found


class Trainer(TorchStep):
    notes = (
        "Give these settings to a new Trainer, and any max_length to the tokenizer. "
        "Changing trainer.args does not apply them.",
    )

    def __init__(
        self, trainer: Any, inputs: Any, is_users: IsUsers, seconds: float, *, trains: bool = True
    ) -> None:
        args, own = trainer.args, vars(trainer)
        if args.n_gpu > 1 or args.world_size > 1 or args.deepspeed or args.torch_compile:
            raise CannotReplayError("it uses several GPUs, DeepSpeed or torch.compile")
        self.setting = f"per_device_{'train' if trains else 'eval'}_batch_size"
        self.trains, self._accumulates = trains, args.gradient_accumulation_steps
        self._precision = "fp16" if args.fp16 else "bf16" if args.bf16 else None
        is_prepared = getattr(trainer.model, "_is_accelerate_prepared", False)
        self._model = weakref.ref(trainer.model)
        is_wrapped = "_original_forward" in vars(trainer.model)
        self._is_mixed = is_wrapped or (trainer.accelerator.native_amp and not is_prepared)
        self._checkpointing = checkpointing.name(args)
        self._has = {"bf16": self._is_mixed, "checkpointing": getattr(args, self._checkpointing)}
        made = trainer.optimizer and unwrapped(trainer.optimizer)
        is_adam = type(made) is torch.optim.AdamW or "adamw_torch" in str(args.optim).lower()
        self._has["optimizer"] = not is_adam
        self.moves_to_gpu = not next(trainer.model.parameters()).is_cuda
        names = ("train_dataset", "eval_dataset", "processing_class", "callback_handler")
        left_out = [own[name] for name in names if own.get(name) is not None]
        super().__init__(trainer, dict(inputs), is_users, seconds, None, left_out)

    @classmethod
    def before_a_run(cls, trainer: Any, is_users: IsUsers) -> Trainer:
        if trainer.train_dataset is None:
            raise CannotReplayError("the trainer has no train_dataset")
        reader = copy.copy(trainer)
        reader.args = copy.copy(trainer.args)
        vars(reader.args).update(dataloader_num_workers=0, dataloader_pin_memory=False)
        vars(reader.args).update(
            dataloader_prefetch_factor=None, dataloader_persistent_workers=False
        )
        reader.accelerator = Silent()  # which would register the loader, and move its batches
        vars(reader.accelerator)["prepare"] = lambda loader: loader
        size = reader._train_batch_size = trainer.args.per_device_train_batch_size
        with torch.random.fork_rng([]):
            return cls(trainer, largest_batch(reader.get_train_dataloader(), size), is_users, 10)

    def code(self, variables: Mapping[str, Any]) -> dict[Change, str]:
        return super().code(variables) | {
            "bf16": f"{self._precision or 'bf16'}=True",
            "checkpointing": f"{self._checkpointing}=True",
            "optimizer": 'optim="adafactor"',
        }

    def changes(self, variables: Mapping[str, Any]) -> dict[Change, str]:
        found, codes = super().changes(variables), self.code(variables)
        if self.trains:  # whether or not it has made its optimizer yet
            found["optimizer"] = codes["optimizer"]
        if self._precision:  # it may be asked for and ignored, also on a card without bfloat16
            found["bf16"] = codes["bf16"]
        return {change: code for change, code in found.items() if not self._has.get(change)}

    def prerequisites(self, variables: Mapping[str, Any]) -> dict[Change, Prerequisite]:
        """accelerate keeps the precision of a model's first run, which may be still to come."""
        if (model := self._model()) is None:
            return {}
        path, reason = path_to(model, variables), "a model that has run keeps its precision"
        line = path and f"{path}._is_accelerate_prepared = False"
        advice = f"Also run `{line}`, or" if line else "Make the model anew for it, since"
        return {"bf16": Prerequisite(line, f"{advice} {reason}.")}

    def accumulating(self, batch: int, steps: int) -> str:
        return f"gradient_accumulation_steps={steps * self._accumulates}"

    def run(self, trainer: Any, run: Run) -> None:
        args, model = trainer.args, trainer.model
        if self._is_mixed or "bf16" in run.changes:  # as accelerate prepares a model
            autocast = torch.autocast("cuda", torch.float16 if args.fp16 else torch.bfloat16)
            to_float = importlib.import_module("accelerate.utils").convert_outputs_to_fp32
            model.forward = to_float(autocast(vars(model).get("_original_forward", model.forward)))
        while not self.trains:
            model.eval()
            only_loss = trainer.compute_metrics is None
            _outputs = trainer.prediction_step(model, run.batch(), only_loss)
            run.end_pass()
        if self._has["checkpointing"]:
            checkpointing.enable(model)
        if "optimizer" in run.changes:
            trainer.optimizer, args.optim = None, type(args.optim)("adafactor")
        optimizer = unwrapped(trainer.optimizer or trainer.create_optimizer())
        run.optimizers[:] = [optimizer]
        trainer.current_gradient_accumulation_steps = self._accumulates
        type(model).zero_grad(model)
        while True:
            trainer.training_step(model, run.batch())
            if args.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
            optimizer.step()
            if self._accumulates == 1:
                model.zero_grad()
            run.end_pass()


class Generation(TorchStep):
    trains = False

    def __init__(self, frames: Sequence[StackFrame], is_users: IsUsers, seconds: float) -> None:
        call = frames[0]
        model, *given = call.names["args"]
        options = {name: v for name, v in call.names["kwargs"].items() if name != "streamer"}
        super().__init__(model, (given, options), is_users, seconds)
        resolved = (frame.names.get("generation_config") for frame in frames)
        settings = next(filter(None, resolved), model.generation_config)
        prompts = [each.shape[-1] for each in specs.specs_in(self.inputs) if len(each.shape) == 2]
        start = 1 if model.config.is_encoder_decoder or not prompts else prompts[0]
        self.passes = max(1, settings.max_new_tokens or (settings.max_length or 20) - start)
        self.shapes += f" and {self.passes:,} new ones" if self.tokens else ""

    def code(self, variables: Mapping[str, Any]) -> dict[Change, str]:
        return {"sequence": f"prompts cut to {self.tokens // 2:,} tokens"}

    def run(self, model: Any, run: Run) -> None:
        given, options = run.batch()
        calls = itertools.count()
        model.register_forward_pre_hook(lambda *_: run.end_pass() if next(calls) else None)
        options |= {"min_new_tokens": self.passes} if run.is_real else {}
        model.generate(*given, **options)


class Lightning(TorchStep):
    setting = "batch_size"
    moves_to_gpu = True  # as `fit` does, which moves the model back at its end

    def __init__(
        self, module: Any, batch: Any, method: str, is_users: IsUsers, seconds: float
    ) -> None:
        if not module.automatic_optimization:
            raise CannotReplayError("it uses Lightning's manual optimization")
        self._method, self.trains, trainer = method, method == "training_step", module._trainer
        if trainer and trainer.world_size > 1:
            raise CannotReplayError("it uses several GPUs")
        self._precision = str(trainer.precision) if trainer else "32-true"
        self._accumulates = trainer.accumulate_grad_batches if trainer else 1
        left_out = [*trainer.callbacks, *trainer.loggers, trainer.fit_loop] if trainer else []
        state = module, list(trainer.optimizers) if trainer else []
        super().__init__(state, batch, is_users, seconds, None, left_out)

    @classmethod
    def after_a_run(cls, trainer: Any, is_users: IsUsers) -> Lightning:
        if trainer.lightning_module is None or trainer.train_dataloader is None:
            raise ValueError("this trainer has not seen a model yet; call gm.fit(module, batch)")
        batch = largest_batch(trainer.train_dataloader, _SAMPLES // 8)
        return cls(trainer.lightning_module, batch, "training_step", is_users, 10)

    def code(self, variables: Mapping[str, Any]) -> dict[Change, str]:
        found = super().code(variables)
        found["bf16"] = 'precision="bf16-mixed"'
        return {c: code for c, code in found.items() if c != "bf16" or "32" in self._precision}

    def accumulating(self, batch: int, steps: int) -> str:
        return f"accumulate_grad_batches={steps * self._accumulates}"

    def run(self, state: Any, run: Run) -> None:
        module, optimizers = state
        vars(module).update(log=Silent(), log_dict=Silent(), _device=run.device)
        if self.trains and not optimizers:
            optimizers = run.optimizers = _optimizers(module.configure_optimizers())
        # For training, Lightning leaves each layer in the mode that it is in.
        method = getattr(module if self.trains else module.eval(), self._method)
        dtype = torch.bfloat16 if "bf16" in self._precision else torch.float16
        is_mixed = "mixed" in self._precision
        while True:
            given = [run.batch(), 0, 0][: min(method.__code__.co_argcount - 1, 2) or 2]
            mixed = torch.autocast("cuda", dtype) if is_mixed else run.autocast()
            with mixed, torch.set_grad_enabled(self.trains):
                loss = method(*given)
            if self.trains:
                if self._accumulates == 1:
                    optimizers[0].zero_grad()
                (loss["loss"] if isinstance(loss, dict) else loss).backward()
                optimizers[0].step()
            run.end_pass()


def _optimizers(value: Any) -> list[Any]:
    if isinstance(value, torch.optim.Optimizer):
        return [value]
    items = list(value.values()) if isinstance(value, dict) else value
    return [o for each in items for o in _optimizers(each)] if type(items) in (list, tuple) else []


def failed(frames: Sequence[StackFrame], is_users: IsUsers, seconds: float) -> TorchStep | None:
    for depth, (call, inside) in enumerate(zip(frames, frames[1:])):
        # Its decorator still has the arguments as they were given.
        given = call.names.get("args") if inside.code.co_name == "generate" else None
        if type(given) is tuple and given and is_a(given[0], "transformers", "GenerationMixin"):
            return Generation(frames[depth:], is_users, seconds)
    own = [f for f in frames if is_a(f.names.get("self"), "transformers", "Trainer")]
    if loops := [f for f in own if "inputs" in f.names]:
        evaluating = [f for f in loops if f.code.co_name in ("evaluation_loop", "prediction_step")]
        names = (evaluating or loops)[0].names
        return Trainer(names["self"], names["inputs"], is_users, seconds, trains=not evaluating)
    loops = [f for f in frames if is_a(f.names.get("self"), "lightning", "_Loop")]
    if loops := [f for f in loops if "batch" in f.names]:
        module, batch = loops[-1].names["self"].trainer.lightning_module, loops[-1].names["batch"]
        methods = (f.code.co_name for f in frames if f.code.co_name in _LIGHTNING_STEPS)
        return Lightning(module, batch, next(methods, "training_step"), is_users, seconds)
    return None
