"""A situation as the cells of a notebook, for the casebook's judge."""

from textwrap import indent

from tests.casebook.case import PRELUDES, Case

_WIDTH = 1024
_ROWS_PER_MIB = 256
# marked(mib, n) makes an array that starts with n, and mark(array) reads that back.
_MARKS = {
    "torch": """
def marked(mib, n):
    made = gpu(mib); made[:1].copy_(torch.tensor([n], dtype=torch.uint8)); return made
def mark(array): return int(array.detach().view(torch.uint8).view(-1)[:1].cpu())
def marked_model(mib, n):
    made = nn.Linear(1 << 18, mib, bias=False, device="cuda")
    made.weight.data.view(torch.uint8)[0, :1].copy_(torch.tensor([n], dtype=torch.uint8))
    return made
def to_host(array): return array.reshape(-1)[:1].cpu()
def to_gpu(array): return torch.from_numpy(array).cuda()
""",
    "jax": """
def marked(mib, n): return to_gpu(numpy.full(mib << 20, n, numpy.uint8))
def mark(array): return int(numpy.asarray(array)[0])
def to_host(array): return numpy.array(array)[:1].copy()
def to_gpu(array): return jax.device_put(array).block_until_ready()
""",
    "tensorflow": """
def marked(mib, n): return to_gpu(numpy.full(mib << 18, n, "float32"))
def mark(array): return int(numpy.asarray(array)[0])
def to_host(array): return array.numpy()[:1].copy()
def to_gpu(array):
    with tf.device("GPU:0"): return tf.identity(array)
""",
}
# The line that makes it, and the array to read back. {a} is an array, and {half} half of one.
_HOLDERS = {
    "variable": ("{name} = {a}", "{name}"),
    "list": ("{name} = [{half}, {half}]", "{name}[1]"),
    "dictionary": ("{name} = {{'a': {half}, 'b': [{half}], 'c': 'text'}}", "{name}['b'][0]"),
    "attribute": ("{name} = types.SimpleNamespace(rows={a}, note='text')", "{name}.rows"),
    "many": ("for n in range(10): globals()[f'{name}_{{n}}'] = {tenth}", "{name}_7"),
    "model": ("{name} = marked_model({mib}, {n})", "{name}.weight"),
    "output": ("{name} = get_ipython().execution_count - BEHIND\nShown({a})", "Out[{name}].array"),
}
_SHOWN = """
class Shown:
    def __init__(self, array): self.array = array
BEHIND = get_ipython().execution_count - len(In) + 1
"""
_STEP = {
    "training": "loss = net(torch.empty(rows, 1024, device='cuda')).sum()\n"
    "loss.backward(); opt.step(); opt.zero_grad()",
    "inference": "with torch.no_grad(): net(torch.empty(rows, 1024, device='cuda'))",
    "arrays": "left = gpu(rows // 512); right = gpu(rows // 512); del left, right",
}
_PLACES = {
    "cell": ("", "rows = {rows}\n{body}"),
    "function": ("def run(rows):\n{body}", "run({rows})"),
    "decorator": (
        "def timed(function):\n    @functools.wraps(function)\n"
        "    def wrapper(*given): return function(*given)\n    return wrapper\n"
        "@timed\ndef run(rows):\n{body}",
        "run({rows})",
    ),
    "class": (
        "class Job:\n  def __init__(self): self.parts = net, opt\n"
        "  def run(self, rows):\n    net, opt = self.parts\n{body}\njob = Job()",
        "job.run({rows})",
    ),
    "module": ("def run(net, opt, table, rows):\n{body}", "work.run(net, opt, table, {rows})"),
}


def _hold(form, name, mib, n):
    sizes = {"a": mib, "half": mib // 2, "tenth": mib // 10}
    arrays = {key: f"marked({max(size, 1)}, {n})" for key, size in sizes.items()}
    line, array = (each.format(name=name, mib=mib, n=n, **arrays) for each in _HOLDERS[form])
    return line, f"mark({array}) == {n}"


def _workload(situation):
    """The set-up, the code that fails with its rows, and the same after the user's edit."""
    room, culprit = situation.room, situation.culprit
    layers = min(situation.layers, room // 200)
    copies = {"training": layers + 4, "inference": 3, "arrays": 1}[situation.workload]
    rows = int(room * situation.share * _ROWS_PER_MIB / copies)
    step, setup = _STEP[situation.workload], "net = opt = table = None"
    if situation.workload != "arrays":
        setup += f"\nnet = mlp({layers}, {_WIDTH}); opt = torch.optim.Adam(net.parameters())"
    if culprit == "batch":
        return setup, (step, rows * 5), (step, f"{{batch:{rows}}}")
    if culprit == "one sample":
        step = step.replace("empty(rows", "empty(1, rows")
        return setup, (step, rows * 5), (step, rows)
    if culprit == "model":
        setup += f"\nnet.append(nn.Linear({_WIDTH}, {room * 80}, device='cuda'))"
        setup += "\nopt = torch.optim.Adam(net.parameters())"
        smaller = "net[-1].requires_grad_(False); opt.zero_grad(); opt.state.clear()\n"
        return setup, (step, 8), (smaller + step, 8)
    if culprit == "data set":
        setup += f"\ntable = numpy.zeros(({int(room * 1.2) * 256}, 1024), 'float32')"
        return setup, ("moved = to_gpu(table)", 0), ("moved = to_gpu(table[:64])", 0)
    if culprit == "graphs":
        loop = "total = 0\nfor _ in range(40):\n"
        loop += "    total += net(torch.empty(rows, 1024, device='cuda')).sum()"
        return setup, (loop, rows // 4), (loop + ".item()", rows // 4)
    if culprit == "results":
        made = f"gpu({room // 25})"
        if situation.workload != "arrays":
            made = f"net(torch.empty({room * 10}, 1024, device='cuda')).detach()"
            made = f"torch.no_grad()(lambda: {made})()"
        loop = "found = []\nfor _ in range(30): found.append({})"
        return setup, (loop.format(made), 0), (loop.format(f"to_host({made})"), 0)
    return setup, (step, rows), (step, rows)


def _place(situation, body, rows, module):
    """The file, the definition and the call."""
    definition, call = _PLACES[situation.place]
    definition = definition.replace("{body}", indent(body, "    "))
    call = call.replace("{rows}", str(rows)).replace("{body}", body)
    if situation.place != "module":
        return {}, definition, call
    helpers = f"import numpy{PRELUDES[situation.framework]}{_MARKS[situation.framework]}"
    return {f"{module}.py": helpers + definition}, f"import {module} as work", call


def case(situation):
    room, culprit, framework = situation.room, situation.culprit, situation.framework
    excess = int(room * situation.excess)
    held = [
        _hold(form, f"other{n}", max(int(room * share), 2), n + 1)
        for n, (form, share) in enumerate(situation.bystanders)
    ]
    if culprit == "holder":
        held.append(_hold(situation.holder, "old", excess, 9))
    setup, failing, edited = _workload(situation)
    files, definition, call = _place(situation, *failing, "first")
    more, redefinition, retry = _place(situation, *edited, "second")
    cells = [f"import functools, numpy, types{_MARKS[framework]}{_SHOWN}{setup}"]
    cells += [line for line, _ in held]
    if culprit == "traceback":
        cells.append(f" fails\ndef load():\n    part = gpu({excess})\n    1 / 0\nload()")
    jobs, second = (2,) * situation.small_jobs, situation.second_gpu
    taken = situation.mib - 256 - 600 - 300 * situation.small_jobs - room // 5
    job = f"machine.hold({situation.mib - 1000}, gpu=1)\n" * (second == "taken")
    job += f"Place(machine).killed_job(mib={taken})" * (culprit == "strays")
    cap = room * situation.share / 2 if culprit == "limit" else room * 0.97 * situation.cap
    may_restart = framework != "torch" and culprit in ("limit", "job")
    return Case(
        name=situation.seed,
        framework=framework,
        release=situation.release,
        gpus=2 if second else 1,
        mib=situation.mib,
        jobs=jobs + (taken,) * (culprit == "job"),
        job=job,
        neighbour={"notebook": f"kept = gpu({taken})", "cache": f"gpu({taken});"}.get(culprit, ""),
        files=files | more,
        first=f"%gpumem limit {int(cap)}MB" if cap else "",
        cells="\n# %%".join(
            [*(f"\n{c}" if c[0] != " " else c for c in cells), f"\n{definition}\npass", f"\n{call}"]
        ),
        cause=situation.causes,
        named=framework == "torch",  # a pool rounds its arrays up by much
        says={"one sample": ("already 1",), "model": ("model does not fit",)}.get(culprit, ()),
        mentions=("GPU 1",) * (second == "empty"),
        retry=f"{redefinition}\n{retry}" if failing != edited else "",
        may_lose=None if may_restart or "wrong-gpu" in situation.causes else culprit == "strays",
        intact=" and ".join(["True", *(check for _, check in held)]),
    )
