"""Cells and functions in two parts, of which the first leaves its memory behind."""

from tests.casebook.case import Case

STUDENT = """
model = mlp(8, 1024); opt = torch.optim.Adam(model.parameters())
for _ in range({passes}):
    x = torch.empty({rows}, 1024, device="cuda")
    model(x).sum().backward(); opt.step(); opt.zero_grad()
"""
TRAIN = STUDENT.format(passes=2, rows=40_000)
TEACHER = """
teacher = mlp(25, 8192)
with torch.no_grad(): soft = teacher(torch.empty(8, 8192, device="cuda")).cpu()"""
FIRST = """
first = mlp(6, 8192); adam = torch.optim.Adam(first.parameters(), foreach=False)
loss = first(torch.empty(8, 8192, device="cuda")).sum(); loss.backward(); adam.step()"""
FINDER = """
from accelerate.utils import find_executable_batch_size
kept = gpu(6000)
@find_executable_batch_size(starting_batch_size=2)
def run(batch): gpu(3000 * batch)
run()
"""
MAIN = """
def main():
    features = gpu(6500)
    model = mlp(8, 1024)
    for _ in range(2): model(torch.empty(40_000, 1024, device="cuda")).sum().backward()
main()
"""
CLOSURE = """
def main():
    features = gpu(6500){}; size = lambda: len(features)
    model = mlp(8, 1024)
    for _ in range(2): model(torch.empty(40_000, 1024, device="cuda")).sum().backward()
    return size()
main()
"""
RETURNED = """
def main():
    first = mlp(6, 8192); adam = torch.optim.Adam(first.parameters(), foreach=False)
    first(torch.empty(8, 8192, device="cuda")).sum().backward(); adam.step(){}
    model = mlp(8, 1024)
    for _ in range(2): model(torch.empty(50_000, 1024, device="cuda")).sum().backward()
    return first, model
main();
"""

CASES = [
    Case(
        name="a-teacher-from-earlier-in-the-cell",
        cells=TEACHER + TRAIN,
        cause="earlier-lines",
        says=("Put `%gpumem park teacher` before that line (for _ in range(2):).",),
        keeps="len(teacher) == 50",
    ),
    Case(
        name="a-first-model-that-is-compared-at-the-end",
        cells=f"{FIRST}{STUDENT.format(passes=2, rows=50_000)}layers = len(first), len(model)",
        cause="earlier-lines",
        says=("held by adam, first, from",),
        keeps="len(adam.state) == 12",
    ),
    Case(
        name="the-batch-finder-beside-an-array-of-its-own-cell",
        cells=FINDER,
        cause="earlier-lines",
        says=("Put `%gpumem park kept` before that line (run()).",),
    ),
    Case(
        name="the-first-links-of-a-chain",
        cells="a = torch.empty(600 << 20, device='cuda')\nb = a * 2\nc = b + 1\nd = c * c",
        cause="earlier-lines",
        says=("a, b, from earlier in this cell, which line 4 does not use",),
    ),
    Case(
        name="an-array-from-earlier-in-a-function",
        cells=MAIN,
        cause="earlier-lines",
        says=("features, from earlier in main()", "Put `del features` before"),
    ),
    Case(
        name="a-first-model-that-its-function-returns",
        cells=RETURNED.format(""),
        cause="earlier-lines",
        says=("Put `del adam` before", "move first to RAM"),
        retry=RETURNED.format("; del adam; first.cpu()"),
    ),
    Case(
        name="an-array-that-a-closure-reads-is-not-deleted",
        cells=CLOSURE.format(""),
        cause="earlier-lines",
        says=("move features, size to RAM",),
        never=("del ",),
        retry=CLOSURE.format(".cpu()"),
    ),
    Case(
        name="a-teacher-under-the-time-magic",
        cells=f"%%time{TEACHER}{TRAIN}",
        cause="earlier-lines",
        says=("Put `%gpumem park teacher` before that line (for _ in range(2):).",),
    ),
    Case(
        name="the-layers-of-a-second-model-are-no-results",
        cells="def stack(n): return [nn.Linear(8192, 8192, device='cuda') for _ in range(n)]\n"
        "# %%\none = stack(20)\ntwo = stack(14)",
        cause="earlier-lines",
        says=("%gpumem park one",),
    ),
    Case(
        name="a-table-before-the-weights-in-jax",
        framework="jax",
        mib=4096,
        cells="table = gpu(1800)\nweights = gpu(1400)",
        cause="earlier-lines",
        says=("table = jax.device_get(table)",),
    ),
    Case(
        name="an-earlier-array-that-would-not-make-the-room",
        cells=f"extra = gpu(1500){STUDENT.format(passes=2, rows=400_000)}",
        cause="too-large",
        retry=f"extra = gpu(1500){STUDENT.format(passes=2, rows=40_000)}",
    ),
    Case(
        name="the-first-of-two-views-that-one-loss-needs",
        cells="net = mlp(12, 1024)\n# %%\none = net(torch.empty(130_000, 1024, device='cuda'))\n"
        "two = net(torch.empty(40_000, 1024, device='cuda'))\n(one.sum() + two.sum()).backward()",
        cause="too-large",
        retry="net(torch.empty(40_000, 1024, device='cuda')).sum().backward()",
    ),
    Case(
        name="a-local-with-the-name-of-a-variable",
        cells="old = gpu(5000)\n# %%\ndef work():\n    old = gpu(4000)\nwork()",
        cause="variables",
        says=("`%gpumem park old`",),
    ),
]
