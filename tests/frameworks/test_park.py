"""Parking gives the GPU back, by the driver's figure, and never loses work."""

import json
import sys

import psutil
import pytest

from jupyter_gpumem.core.sizes import format_bytes
from jupyter_gpumem.frameworks.torch.move import GUARD
from tests.frameworks.holding import Notebook
from tests.support import CONTEXT, MIB, ROOT, wait_for
from tests.support.server import add_kernelspec

pytestmark = pytest.mark.frameworks

VALUES = "values = torch.arange(1000).cuda()"
INTACT = "assert values.is_cuda and values.tolist() == list(range(1000))"


@pytest.fixture
def notebook(gpu, start_kernel, python_with):
    notebook = Notebook.start(gpu, start_kernel, python_with)
    notebook.run(VALUES)
    yield notebook
    notebook.run(INTACT)


def is_parked(notebook):
    return notebook.value("[each.parked_bytes for each in gm.snapshot().holders if each.current]")[
        0
    ]


def test_random_graphs_survive_a_fault_at_every_step(gpu, python_with):
    if gpu.simulated:
        gpu.set(gpus=2)
    command = [python_with("torch"), ROOT / "tests" / "frameworks" / "parking_graphs.py"]
    done = gpu.run(command, env=gpu.env(PYTHONPATH=str(ROOT)))
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 1000


TRAINING = """
import peft, transformers
config = transformers.LlamaConfig(
    hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4,
    vocab_size=4000, tie_word_embeddings=True, attn_implementation="eager")
lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).cuda()
opt = torch.optim.AdamW(model.parameters())
tokens = torch.zeros(4, 64, dtype=torch.long).cuda()
model(tokens, labels=tokens).loss.backward(); opt.step()
loss = model(tokens, labels=tokens).loss
def everything():
    states = [each for state in opt.state.values() for each in state.values()]
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    tensors = [*model.state_dict().values(), *states, *gradients]
    return [(each.device, each.cpu().reshape(-1).numpy().tobytes()) for each in tensors]
before = everything()
"""


def test_a_model_in_training_parks_and_the_next_cell_brings_it_back(notebook):
    bare = notebook.held() - notebook.value("torch.cuda.memory_reserved()")
    notebook.run(TRAINING)
    held = notebook.held()
    notebook.run("result = gm.park()")
    assert notebook.value("(torch.cuda.memory_reserved(), result.skipped)") == (0, {})
    assert notebook.value("result.freed") == held - notebook.held()
    assert notebook.held() == bare or not notebook.machine.simulated
    parked = notebook.value("result.parked")

    for line in ("%gpumem", "%gpumem why  # look"):
        assert f"parked, {format_bytes(parked)} in RAM" in notebook.run(line).text
    notebook.run("!true\n%gpumem free\nparts = gm.why().devices[0].parts")
    assert is_parked(notebook) == parked
    roles = notebook.value("{each.label: each.role for each in parts if each.kind == 'parked'}")
    assert {"model": "weights", "opt": "optimizer", "loss": "activations"}.items() <= roles.items()
    assert "base_model" in notebook.run("%gpumem why model").text

    notebook.run("assert everything() == before\nloss.backward(); opt.step()")
    assert not is_parked(notebook)
    notebook.run("assert model.lm_head.weight is model.get_input_embeddings().weight")


TOUCHES = """
import io, pickle, threading
TOUCHES = [values.cpu, values.sum, values.clone, values.tolist, values.__repr__, values.data_ptr,
    lambda: values + 1, lambda: values.add_(1), lambda: values[3:9].cpu(),
    lambda: torch.save(values, io.BytesIO()), lambda: pickle.dumps(values),
    lambda: torch.utils.dlpack.to_dlpack(values)]
errors = []
def touch():
    for each in TOUCHES:
        try: each()
        except RuntimeError as error: errors.append(str(error))
def from_a_thread():
    thread = threading.Thread(target=touch)
    thread.start(), thread.join()
    return errors
"""


def test_a_touch_between_cells_raises_our_error(notebook):
    notebook.run(TOUCHES)
    notebook.run("%gpumem park")
    assert notebook.value("from_a_thread()") == [GUARD] * notebook.value("len(TOUCHES)")
    notebook.run("values.sum()", silent=True, fails=True)
    notebook.kernel.client.inspect("values", 6, reply=True, timeout=60)
    notebook.kernel.client.complete("values.T.", 9, reply=True, timeout=60)
    assert is_parked(notebook)
    assert GUARD in notebook.run("%gpumem unpark\n%gpumem park\nvalues.sum()", fails=True).error


def test_deleting_while_parked_gives_the_ram_back(notebook):
    notebook.run("big = [torch.empty(1 << 16, device='cuda') for _ in range(1000)]")
    notebook.run("bare = torch.arange(8, dtype=torch.uint8).cuda().untyped_storage()")
    notebook.run("%gpumem park")
    process = psutil.Process(notebook.kernel.pid)
    before = process.memory_info().rss
    assert notebook.run("%gpumem free big").text.startswith("Freed 250 MiB of RAM.")
    assert before - process.memory_info().rss > 240 * MIB
    assert is_parked(notebook) == 8008
    notebook.run("assert bare.cpu().tolist() == list(range(8))")


POINTED_AT = """
class Pointer:
    def __init__(self, tensor): self.__cuda_array_interface__ = tensor.__cuda_array_interface__
def numbers(): return torch.arange(1 << 18).cuda()
exported, aliased, lazy = numbers(), numbers(), numbers()
capsule = torch.utils.dlpack.to_dlpack(exported[5:])
alias = torch.as_tensor(Pointer(aliased[5:]), device="cuda")
twin = lazy._lazy_clone()
pool = torch.cuda.MemPool()
with torch.cuda.use_mem_pool(pool): pooled = numbers()
raw = torch.cuda.caching_allocator_alloc(8 << 20)
"""


def test_what_a_raw_pointer_may_reach_stays_with_its_reason(notebook):
    notebook.run(POINTED_AT)
    notebook.run("result = gm.park()")
    assert notebook.value("result.parked") == 8000
    skipped = notebook.value("result.skipped")
    for word in ("exported", "__cuda_array_interface__", "copy-on-write", "MemPool", "no tensor"):
        assert [reason for reason in skipped if word in reason], word
    assert sum(skipped.values()) == notebook.value("torch.cuda.memory_allocated()")
    firsts = "[each[0].item() for each in (torch.from_dlpack(capsule), alias, twin, pooled)]"
    assert notebook.value(firsts) == [5, 5, 0, 0]


REFUSALS = [
    ("CUDA graph", "graph = torch.cuda.CUDAGraph()", "del graph"),
    (
        "process group",
        "import torch.distributed as d\n"
        "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)",
        "d.destroy_process_group()",
    ),
    ("gc.unfreeze()", "import gc; gc.freeze()", "gc.unfreeze()"),
    ("gpulib has arrays", "import gpulib; array = gpulib.Array()", "del array"),
    (
        "came in 2.12",
        "clear = torch._C._clear_storage_data_ptr_access_error_msg\n"
        "del torch._C._clear_storage_data_ptr_access_error_msg",
        "torch._C._clear_storage_data_ptr_access_error_msg = clear",
    ),
    (
        "cannot park safely",
        "guard = torch._C._set_storage_data_ptr_access_error_msg\n"
        "torch._C._set_storage_data_ptr_access_error_msg = lambda *_: None",
        "torch._C._set_storage_data_ptr_access_error_msg = guard",
    ),
    (
        "only 100 MiB is available here",
        "from jupyter_gpumem.features.park import ram\n"
        "available, ram.available = ram.available, lambda: (100 << 20, 'here')",
        "ram.available = available",
    ),
]


def test_a_refusal_changes_nothing_and_its_advice_lifts_it(notebook):
    (notebook.machine.folder / "gpulib.py").write_text("class Array: __cuda_array_interface__ = 0")
    for words, obstacle, remedy in REFUSALS:
        notebook.run(f"{obstacle}\naddress = values.data_ptr()\ntake(1);")
        with notebook.giving_back(0):
            assert words in notebook.run("%gpumem park", fails=True).error
        assert notebook.value("values.data_ptr() == address")
        notebook.run(remedy)
        assert "Parked" in notebook.run("%gpumem park").text


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_a_pool_is_told_what_helps(gpu, start_kernel, python_with, framework):
    notebook = Notebook.start(gpu, start_kernel, python_with, framework, first="%gpumem growth on")
    assert "nothing to park" in notebook.run("%gpumem park").text
    notebook.run("kept = take(0.25)")
    assert "run `%gpumem growth on` first" in notebook.run("%gpumem park", fails=True).error


MODEL = """
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
model[1].weight = model[0].weight
expected = {name: each.tolist() for name, each in model.state_dict().items()}
model.cuda(); big = take(4)
"""
SAVED = "assert {n: each.tolist() for n, each in torch.load('model.pt').items()} == expected"


@pytest.mark.parametrize("package", [True, False], ids=["installed", "not-installed"])
def test_when_the_gpu_has_been_taken(machine, start_server, python_with, package):
    add_kernelspec(machine, "torch", python_with("torch"), package=package)
    server = start_server(machine)
    mine = Notebook(machine, server.open("mine.ipynb", "torch"))
    other = Notebook(machine, server.open("other.ipynb", "torch"))
    mine.run(f"{MODEL}{VALUES}\nran = []")
    mine.begin("pass")
    assert server.act(server.holder("mine.ipynb"), "park").status_code == 202
    mine.finish()
    wait_for(lambda: server.holder("mine.ipynb")["deferred"]["status"] == "done")
    assert server.holder("mine.ipynb")["parked_bytes"] // mine.unit == 4
    assert machine.held(mine.kernel.pid) == CONTEXT
    other.run("taken = take(13)")

    client = mine.kernel.client
    for number in range(3):
        client.execute(f"ran.append({number})")
    first, *queued = (client.get_shell_msg(timeout=60)["content"] for _ in range(4))
    first, *queued = queued  # the first reply is that of the cell before the park
    assert [each["status"] for each in (first, *queued)] == ["error", "aborted", "aborted"]
    assert f"other.ipynb holds {format_bytes(other.held())}" in first["evalue"]
    assert "`%gpumem unpark --wait`" in first["evalue"]
    assert len(first["traceback"]) == 2
    assert (mine.value("ran"), mine.held()) == ([], CONTEXT)
    refused = server.act(server.holder("mine.ipynb"), "unpark")
    assert (refused.status_code, "other.ipynb holds" in refused.text) == (422, True)

    mine.run("%gpumem save model model.pt")
    assert "File exists" in mine.run("%gpumem save model model.pt", fails=True).error
    client.execute(f"%gpumem unpark --wait\n{INTACT}\n{SAVED}\nran.append('on')")
    wait_for(lambda: "Waiting" in (server.holder("mine.ipynb")["note"] or ""))
    other.run("del taken; torch.cuda.empty_cache()")
    assert mine.value("ran") == ["on"]


def test_the_kernels_own_limit_is_not_waited_for(notebook):
    notebook.run("big = take(2)")
    notebook.run("%gpumem park\n%gpumem limit 64MB")
    assert "`%gpumem limit off`" in notebook.run("pass", fails=True).error
    assert "`%gpumem limit off`" in notebook.run("%gpumem unpark --wait", fails=True).error
    notebook.run("%gpumem limit off")


def test_parking_on_gpu_1_makes_no_context_on_gpu_0(make_machine, start_kernel, python_with):
    machine, env = make_machine(gpus=2), "%env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    notebook = Notebook.start(machine, start_kernel, python_with, first=env)
    notebook.run("values = torch.arange(1000).to('cuda:1')")
    notebook.run("%gpumem park")
    assert machine.held(notebook.kernel.pid, 1) == CONTEXT
    notebook.run(f"{INTACT}\nassert values.device.index == 1")
    assert notebook.kernel.pid not in machine.gpus()[0]["pids"]
    listed = machine.run([sys.executable, "-m", "jupyter_gpumem.monitor", "1"]).stdout
    assert [len(gpu["others"]) for gpu in json.loads(listed)] == [0, 1]
