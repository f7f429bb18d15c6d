"""The right resource is blamed, and a limit is called applied only where it holds."""

import re

import pytest

from tests.frameworks.holding import Notebook
from tests.support import wait_for

pytestmark = pytest.mark.frameworks


def hint(notebook, code):
    return "\n".join(re.findall("^gpumem: (.*)", notebook.run(code, fails=True).text, re.MULTILINE))


def test_tensorflow_is_not_told_to_restart_for_a_full_disk_or_for_ram(
    gpu, start_kernel, python_with
):
    notebook = Notebook.start(
        gpu, start_kernel, python_with, "tensorflow", first="%gpumem growth on"
    )
    notebook.run("kept = take(1)")
    disk = notebook.run("tf.io.write_file('/dev/full', 'x' * 100_000)", fails=True)
    assert disk.error.startswith("ResourceExhaustedError")
    assert "gpumem:" not in disk.text
    ram = hint(notebook, "with tf.device('CPU:0'): tf.fill([1 << 23, 1 << 23], 1.0)")
    assert ram.startswith("the machine's RAM ran out")
    assert notebook.value("gm.why().causes") == []
    assert "RAM" not in (on_gpu := hint(notebook, "take(64)"))
    assert on_gpu


def test_jax_on_the_cpu_blames_ram(gpu, start_kernel, python_with):
    notebook = Notebook.start(gpu, start_kernel, python_with, "jax", first="%gpumem growth on")
    notebook.run("kept = take(1)")
    cell = "with jax.default_device(jax.devices('cpu')[0]): jax.numpy.ones(1 << 46).sum().item()"
    assert hint(notebook, cell).startswith("the machine's RAM ran out")


def test_a_failure_to_pin_ram_is_not_the_gpus(make_machine, start_kernel, python_with):
    notebook = Notebook.start(make_machine(pinned_mib=64), start_kernel, python_with)
    notebook.run("kept = take(1)")
    for cell in (
        "torch.empty(256 << 20, dtype=torch.uint8).pin_memory()",
        "list(torch.utils.data.DataLoader([torch.empty(64 << 20)], pin_memory=True))",
    ):
        assert hint(notebook, cell).startswith("RAM could not be pinned")
    assert hint(notebook, "torch.empty(1 << 46)").startswith("the machine's RAM ran out")


def test_an_editors_hidden_request_is_no_cell(gpu, start_kernel, python_with):
    notebook = Notebook.start(gpu, start_kernel, python_with)
    notebook.run("%config GpumemMagics.autofree = True\nkept = take(1)")

    def state():
        return notebook.value("(len(gm.history().cells), torch.cuda.memory_allocated())")

    def ask():
        before = state()
        notebook.run("print(len(dir()))", store_history=False)
        assert state() == before

    notebook.run("train()", fails=True)
    ask()
    assert notebook.value("__import__('sys').last_type is torch.OutOfMemoryError")
    assert notebook.value("len(gm.why().causes)")
    notebook.run("%gpumem park")
    ask()
    assert notebook.value("torch.cuda.memory_allocated()") == 0


def test_tensorflow_that_may_have_started_unseen_is_not_called_capped(
    machine, start_kernel, python_with
):
    kernel = start_kernel(machine, python_with("tensorflow"), env=machine.env(empty_math=True))
    kernel.run("%load_ext jupyter_gpumem\nimport jupyter_gpumem as gm, tensorflow as tf")
    kernel.run("assert tf.test.gpu_device_name()")
    assert kernel.value("gm.limit(0.25).states") == {"TensorFlow": "needs restart"}


def test_a_second_gpu_before_pytorch_2_10_is_not_called_capped_until_it_is(
    make_machine, start_kernel, python_with
):
    machine = make_machine(gpus=2)
    first = "%load_ext jupyter_gpumem\nimport jupyter_gpumem as gm\n%gpumem limit 0.25"
    notebook = Notebook(machine, start_kernel(machine, python_with("torch-2.4.1")), first=first)
    notebook.run("here = take(1)")
    assert notebook.value("gm.limit().states") == {"PyTorch": "pending"}
    assert "the limit did not hold on cuda:1" in notebook.run("there = take(6, 'cuda:1')").text
    assert notebook.value("gm.limit().states") == {"PyTorch": "applied"}
    notebook.run("del there; torch.cuda.empty_cache(); take(6, 'cuda:1')", fails=True)


def test_a_kernel_does_not_wait_for_its_own_cache(gpu, start_kernel, python_with):
    notebook = Notebook.start(gpu, start_kernel, python_with)
    for _ in range(2):
        notebook.run(f"%gpumem wait {10 * notebook.unit >> 20}MiB --timeout 1 min\ntake(10);")


def test_a_shell_that_runs_no_job_holds_no_waiter_back(machine):
    script = "jupyter gpumem wait 5GB && true; touch asked; read line"
    machine.spawn(["bash", "-c", script], stdin=-1, stdout=-1)
    wait_for((machine.folder / "asked").exists)
    assert machine.run(["jupyter", "gpumem", "wait", "5GB", "--timeout", "20", "s"]).returncode == 0
