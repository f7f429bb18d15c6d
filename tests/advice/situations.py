"""Situations composed from independent choices, whose true cause is known by construction.

Each starts as a session that works: its workload takes about a third of the room, and its
bystanders a few hundredths each. One culprit is then added, and removing it alone is enough.
"""

import random
from dataclasses import dataclass

SIZES = (2, 4, 6, 8, 12, 16, 24, 32, 48, 80)  # GiB
RELEASES = {"torch": 3, "torch-2.11.0": 3, "torch-2.4.1": 3, "jax": 1, "tensorflow": 1}
PLACES = ("cell", "function", "decorator", "class", "module")
ARRAY_HOLDERS = ("variable", "list", "dictionary", "attribute", "many")
HOLDERS = (*ARRAY_HOLDERS, "model", "output")
# Each culprit, with the cause that it is.
CULPRITS = {
    "batch": "too-large",
    "results": "accumulating",
    "data set": "data",
    "holder": "variables",
    "limit": "own-limit",
    "job": "others",
    "graphs": "accumulating",
    "one sample": "too-large",
    "model": "too-large",
    "traceback": "earlier-error",
    "notebook": "others",
    "cache": "others",
    "strays": "strays",
}
_ANY_FRAMEWORK = 6  # the first so many
_IN_RAM = ("results", "data set", "holder", "notebook")  # they, or their remedy, fill RAM


@dataclass(frozen=True)
class Situation:
    seed: str
    release: str
    mib: int
    culprit: str
    workload: str  # training, inference or arrays
    place: str  # where its code lives
    layers: int
    share: float  # of the room, which the workload takes
    excess: float  # of the room, which the culprit takes
    holder: str  # the culprit's form, if it is in this kernel
    bystanders: tuple  # of (form, share)
    small_jobs: int
    cap: bool  # one that leaves enough room
    second_gpu: str | None  # empty or taken

    @property
    def framework(self):
        return self.release.partition("-")[0]

    @property
    def room(self):
        """The MiB that the framework can have, on an otherwise empty GPU."""
        usable = self.mib - 256 - 300 - 300 * self.small_jobs
        return (self.mib - 256) * 3 // 4 if self.framework == "jax" else usable

    @property
    def causes(self):
        """With an empty GPU beside one that others have filled, moving there is right too."""
        cause = CULPRITS[self.culprit]
        can_move = self.second_gpu == "empty" and cause in ("others", "strays")
        return (cause, "wrong-gpu") if can_move else (cause,)


def compose(seed, *, most_ram_gib=80):
    pick = random.Random(seed)
    [release] = pick.choices(list(RELEASES), list(RELEASES.values()))
    is_torch = release.startswith("torch")
    culprit = pick.choice(list(CULPRITS)[: None if is_torch else _ANY_FRAMEWORK])
    fills_ram = culprit in _IN_RAM or not is_torch
    gib = pick.choice([size for size in SIZES if size <= most_ram_gib or not fills_ram])
    workload = pick.choice(["training", "inference", "arrays"]) if is_torch else "arrays"
    workload = {"graphs": "training", "model": "training", "one sample": "inference"}.get(
        culprit, workload
    )
    holders = HOLDERS if is_torch else ARRAY_HOLDERS
    most = min(0.03, most_ram_gib / gib / 8)
    return Situation(
        seed=seed,
        release=release,
        mib=gib * 1024,
        culprit=culprit,
        workload=workload,
        place=pick.choice(PLACES),
        layers=pick.randint(4, 16),
        share=pick.uniform(0.3, 0.45),
        excess=pick.uniform(0.74, 0.8),
        holder=pick.choice(holders),
        bystanders=tuple(
            (form, pick.uniform(most / 5, most))
            for form in pick.sample(holders, pick.randint(0, 3))
        ),
        small_jobs=pick.randint(0, 2) if gib > 4 and is_torch else 0,
        cap=is_torch and culprit != "limit" and pick.random() < 0.2,
        second_gpu=pick.choice([None, None, "empty", "taken"]),
    )
