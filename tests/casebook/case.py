"""A situation in which a notebook runs out of GPU memory, and the right answer to it."""

from dataclasses import dataclass, field

# gpu(mib) allocates.
PRELUDES = {
    "torch": """
import torch
from torch import nn
torch.backends.cudnn.enabled = False
def gpu(mib): return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
def mlp(layers, width):
    pairs = ((nn.Linear(width, width, device="cuda"), nn.ReLU()) for _ in range(layers))
    return nn.Sequential(*[layer for pair in pairs for layer in pair])
""",
    "tensorflow": """
import tensorflow as tf
def gpu(mib):
    with tf.device("GPU:0"): return tf.fill([mib, 1 << 18], 1.0)
""",
    "jax": """
import jax, numpy
def gpu(mib): return jax.device_put(numpy.zeros(mib << 20, numpy.uint8)).block_until_ready()
""",
}


@dataclass(kw_only=True)
class Case:
    name: str
    after: str = ""  # the public report that it is rebuilt from
    framework: str = "torch"
    release: str = ""  # the environment, if it is not the framework's newest
    gpus: int = 1
    mib: int = 8192
    jobs: tuple = ()  # the MiB of other programs, which end if the advice is to wait
    files: dict = field(default_factory=dict)
    job: str = ""  # Python for the test's process, which has `machine` and `Place`
    neighbour: str = ""  # a cell of another notebook, which runs first
    first: str = ""  # before the framework is imported
    cells: str  # divided by "# %%". The last one runs out, and so does one marked "# %% fails".
    cause: str | tuple | None  # or any of several; None for a session in which no cell fails
    says: tuple = ()  # in the hint's first line
    mentions: tuple = ()  # in any of its lines
    never: tuple = ()  # in none of its lines
    named: bool = True  # whether `why` must find a holder for 95% of the memory
    rows: dict = field(default_factory=dict)  # of `why`, by label: the role and the MiB
    # In place of the last cell. {remedy} is the hint's line, and {batch:8} its batch, or else 8.
    retry: str = ""
    frees: int = 0  # the MiB that the driver must get back, at least
    may_lose: bool | None = False  # whether the remedy announces a loss; None for either
    intact: str = "True"  # must hold after the remedy
    keeps: str = "True"  # must hold after the retry
