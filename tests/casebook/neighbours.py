"""Children, other notebooks, other jobs and other GPUs."""

from tests.casebook.case import Case

WORK = """
import torch
KEPT = []
def work(mib): KEPT.append(torch.empty(mib << 20, dtype=torch.uint8, device="cuda"))
"""

CASES = [
    Case(
        name="the-kernels-own-workers",
        after="ray-project/ray#29606",
        files={"tasks.py": WORK},
        cells="""
import multiprocessing, tasks
pool = multiprocessing.get_context("spawn").Pool(1)
pool.map(tasks.work, [5000]);
# %%
result = gpu(4000)""",
        cause="children",
        says=("5.2 GiB", "pid "),
        frees=5300,
        may_lose=True,
    ),
    Case(
        name="workers-of-a-killed-job",
        after="pytorch/pytorch#1085",
        job="Place(machine).killed_job(mib=6000)",
        cells="small = gpu(8)\n# %%\nresult = gpu(4000)",
        cause="strays",
        says=("6.2 GiB",),
        frees=6300,
        may_lose=True,
    ),
    Case(
        name="a-neighbours-cache",
        neighbour="kept = gpu(100)\ngpu(6000);",
        cells="result = gpu(4000)",
        cause="others",
        says=("neighbour.ipynb", "only cached"),
        frees=6000,
    ),
    Case(
        name="a-forgotten-notebook",
        neighbour="kept = gpu(6000)",
        cells="result = gpu(4000)",
        cause="others",
        says=("neighbour.ipynb", "6.2 GiB", "Park"),
        frees=6000,
    ),
    Case(
        name="a-small-neighbour-is-not-to-blame",
        neighbour="kept = gpu(300)",
        cells="old = gpu(5000)\n# %%\nresult = gpu(4000)",
        cause="variables",
        frees=5000,
    ),
    Case(
        name="gpu-0-is-taken-and-gpu-1-is-free",
        after="pytorch/pytorch#3477",
        gpus=2,
        job="machine.hold(7000)",
        cells="result = gpu(4000)",
        cause="wrong-gpu",
        says=("GPU 1",),
        frees=0,
    ),
    Case(
        name="the-gpu-is-chosen-too-late",
        after="pytorch/pytorch#9158",
        gpus=2,
        job="machine.hold(7000)",
        cells="""
import os
torch.cuda.init()
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
# %%
result = gpu(4000)""",
        cause="wrong-gpu",
        says=("too late",),
        frees=0,
    ),
]
