"""The lines of an answer."""

from __future__ import annotations

from ...core.messages import Facts
from ...core.remedies import listed
from ...core.sizes import MIB, format_bytes
from ...frameworks.capabilities.replaying import Change, Step, Trial

NOTHING_FAILED = (
    "no step has run out of memory yet. Name a trainer, as in `%gpumem fit trainer`, "
    "or call gm.fit(model, batch, optimizer, loss)"
)
CHECK_IT = "A card may take more for this step than a replay sees. `--check` tries it."
_ROLES = {"weights": "weights", "gradients": "gradients", "optimizer": "optimizer state"}
_WIDTH = 30


def _set(step: Step, batch: int) -> str:
    return f"{step.setting}={batch}" if step.setting else f"a batch of {batch}"


def verdict(step: Step, trial: Trial, batch: int, needed: int, *, is_checked: bool) -> str:
    shapes = f", {step.shapes}" if step.shapes else ""
    sizes = f"{format_bytes(needed)} of {format_bytes(trial.available)}{shapes}"
    if batch == 0:
        roles = {_ROLES[role]: size for role, size in trial.roles.items()}
        roles["activations and temporaries"] = needed - trial.others - sum(roles.values())
        roles["the rest of this kernel"] = trial.others
        parts = ", ".join(f"{name} {format_bytes(n)}" for name, n in roles.items() if n >= 32 * MIB)
        return f"No batch fits. One sample needs {sizes}: {parts}."
    start = _set(step, batch) if step.setting else _set(step, batch).capitalize()
    more = f" That is {batch / step.batch:.1f} times your {step.batch}." * (batch > step.batch)
    return f"{start} {'fits' if is_checked else 'should fit'}: {sizes}.{more}"


def option(step: Step, change: Change, code: str, batch: int) -> str:
    if change == "accumulation":
        return f"  {f'for your batch of {step.batch}:':<{_WIDTH}} {batch}, with {code}"
    return f"  {code:<{_WIDTH}} {batch}"


def taken(size: int) -> str:
    said = f"This leaves room for {format_bytes(size)} that the lines before the step make again."
    return said if size >= 32 * MIB else ""


def remedy(step: Step, code: str, batch: int) -> str:
    """Keywords go on one line. For other code, the batch is a comment."""
    is_keyword = code.partition("=")[0].isidentifier() and "_batch_size" in step.setting
    return f"{_set(step, batch)}, {code}" if is_keyword else f"{code}  # with {_set(step, batch)}"


def together(step: Step, trial: Trial, codes: list[str], batch: int) -> str:
    if batch:
        return f"  Only all of these together allow {_set(step, batch)}: {'  '.join(codes)}"
    lighter = "an optimizer with less state (SGD, Adafactor), " * ("optimizer" in trial.roles)
    return f"  No setting that was tried helps. Use {lighter}a smaller or quantized model, or LoRA."


def others(trial: Trial, facts: Facts | None) -> str:
    if trial.others < trial.available / 8:
        return ""
    held = (
        [each["label"] for each in facts["entries"] if each["code"] == "variables"] if facts else []
    )
    such_as = f", such as {listed(held, most=3)}," if held else ""
    return (
        f"Values that the step does not use{such_as} hold {format_bytes(trial.others)}. "
        "Without them a larger batch fits; `%gpumem why` shows how to release each."
    )
