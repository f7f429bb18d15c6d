"""Which part of the package may import what."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PACKAGE = "jupyter_gpumem"
SOURCES = {
    path.relative_to(ROOT / PACKAGE).as_posix(): path.read_text()
    for path in (ROOT / PACKAGE).rglob("*.py")
}
VIEWS = {"kernel", "machine"}
SHARED = VIEWS | {"monitor", "render", "actions", "diagnosis", "doctor"}
MAY_IMPORT = {
    "kernel": set(),
    "machine": set(),
    "monitor": VIEWS,
    "render": VIEWS | {"monitor"},
    "actions": VIEWS | {"monitor", "render"},
    "diagnosis": VIEWS | {"monitor", "render"},
    "doctor.py": VIEWS | {"monitor", "render"},
    "notebook": SHARED,
    "server": SHARED,
    "launch.py": SHARED,
    "cli.py": SHARED | {"launch"},
}


def nodes(path):
    return ast.walk(ast.parse(SOURCES[path]))


def imports(path):
    """The full name of everything that a file imports, at any depth."""
    package = ".".join([PACKAGE, *path.split("/")[:-1]])
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def files(layer):
    found = [path for path in SOURCES if path.split("/")[0] == layer]
    assert found
    return found


def importers(*packages):
    return {p for p in SOURCES for name in imports(p) if name.split(".")[0] in packages}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    names = [name.split(".") for path in files(layer) for name in imports(path)]
    used = {name[1] for name in names if name[0] == PACKAGE}
    assert used - {layer, "__version__"} <= MAY_IMPORT[layer]


def test_the_kernel_layer_can_be_loaded_by_path_into_any_python():
    for path in files("kernel"):
        for node in ast.walk(ast.parse(SOURCES[path], feature_version=(3, 9))):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.level <= path.count("/"), path
            elif isinstance(node, ast.ImportFrom):
                assert node.module.split(".")[0] in sys.stdlib_module_names, path
            elif isinstance(node, ast.Import):
                assert {a.name.split(".")[0] for a in node.names} <= sys.stdlib_module_names, path


def test_one_module_talks_to_nvml():
    assert importers("pynvml") == {"machine/nvml.py"}


def test_no_module_imports_a_framework():
    assert not importers("torch", "tensorflow", "keras", "jax", "cupy", "paddle", "numpy")


def test_only_the_adapters_name_a_framework():
    names = re.compile(r"torch|tensorflow|keras|\bjax|flax|cupy|paddle", re.IGNORECASE)
    naming = {path for path, text in SOURCES.items() if names.search(text)}
    assert {path.rpartition("/")[0] for path in naming} == {"kernel/frameworks"}


def test_there_is_no_import_circle():
    modules = {f"{PACKAGE}.{path[:-3].replace('/', '.')}": path for path in SOURCES}
    modules = {name.removesuffix(".__init__"): path for name, path in modules.items()}

    def imported(path):
        names = (name if name in modules else name.rpartition(".")[0] for name in imports(path))
        return {modules[name] for name in names if name in modules}

    graph = {path: imported(path) for path in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_one_module_sends_signals():
    senders = {"killpg", "terminate", "send_signal", "pidfd_send_signal", "pthread_kill"}

    def signals(node):
        if not isinstance(node, ast.Attribute):
            return False
        # The package's own `kill.kill` is the command, which asks first.
        return node.attr in senders or (node.attr == "kill" and ast.unparse(node) != "kill.kill")

    assert {path for path in SOURCES if any(map(signals, nodes(path)))} == {
        "machine/processes/signals.py"
    }


def test_importing_the_package_loads_nothing_else():
    script = f"import sys, {PACKAGE}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert [name for name in loaded if name.startswith(PACKAGE)] == [PACKAGE]
    assert not {"IPython", "psutil", "pynvml"} & set(loaded)
