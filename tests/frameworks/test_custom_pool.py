"""A MemPool whose allocator calls back into Python, with the allocator's lock held."""

import pytest

from tests.frameworks.holding import Notebook
from tests.support import wait_for
from tests.support.server import add_kernelspec

pytestmark = pytest.mark.frameworks

POOL = """
import ctypes, os, threading, time, torch
from ctypes import c_int, c_size_t, c_void_p
cuda = ctypes.CDLL("libcuda.so.1")

@ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
def allocate(size, device, stream):
    time.sleep(0.02)  # which gives up the GIL
    cuda.cuMemAlloc_v2(ctypes.byref(address := c_void_p()), c_size_t(size))
    return address.value

@ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
def release(address, size, device, stream):
    cuda.cuMemFree_v2(c_void_p(address))

kept = take(1)
functions = [ctypes.cast(each, c_void_p).value for each in (allocate, release)]
allocator = torch._C._cuda_customAllocator(*functions)
pool, blocks = torch.cuda.MemPool(allocator), []

def fill(done):
    torch.cuda.synchronize()  # which gives a new thread the context
    with torch.cuda.use_mem_pool(pool):
        while not done():
            blocks.append(torch.empty(2 << 20, dtype=torch.uint8, device="cuda"))
            open("filling", "w").close()
"""
UNTIL_TOLD = "lambda: os.path.exists('enough')"


@pytest.fixture
def panel(gpu, start_server, python_with):
    add_kernelspec(gpu, "torch", python_with("torch"))
    server = start_server(gpu)

    def use():
        [found] = server.holder("a.ipynb")["devices"].values()
        return found

    return server, Notebook(gpu, server.open("a.ipynb", "torch")), use


@pytest.mark.parametrize("where", ["cell", "thread"])
def test_polls_get_older_counters_and_the_allocations_go_on(panel, where):
    server, notebook, use = panel
    notebook.run(POOL)
    if where == "cell":
        notebook.kernel.client.execute(f"fill({UNTIL_TOLD})")
    else:
        notebook.run(f"thread = threading.Thread(target=fill, args=[{UNTIL_TOLD}]); thread.start()")
    wait_for((server.root / "filling").exists)
    for _ in range(5):
        before = use()
        wait_for(lambda: use()["bytes"] > before["bytes"])  # noqa: B023 (called at once)
        assert before["counted_at"]
        assert before["allocated"] >= notebook.unit
        if where == "thread":
            assert server.act(server.holder("a.ipynb"), "why").ok
            notebook.run("pass")
    (server.root / "enough").touch()
    notebook.run("thread.join()" if where == "thread" else "pass")
    assert use()["allocated"] == notebook.value("torch.cuda.memory_allocated()")


def test_a_pool_without_a_custom_allocator_keeps_the_figures_live(panel):
    _, notebook, use = panel
    notebook.begin("pool = torch.cuda.MemPool()\nwith torch.cuda.use_mem_pool(pool): x = take(1)")
    assert (use()["allocated"], use()["counted_at"]) == (notebook.unit, None)
    notebook.finish()


def test_measure_and_watch_with_a_pool_from_before_the_extension(gpu, start_kernel, python_with):
    notebook = Notebook(gpu, start_kernel(gpu, python_with("torch")))
    notebook.run(POOL)
    notebook.run("%load_ext jupyter_gpumem\nimport jupyter_gpumem as gm\n%gpumem watch")
    notebook.run("with gm.measure() as m: fill(lambda: len(blocks) == 500)")
    assert notebook.value("m.change") == 1000 << 20
