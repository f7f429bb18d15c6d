import json
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

import jupyter_gpumem
from tests.support import ROOT


def build_without_node(source, kind):
    command = [sys.executable, "-m", "hatchling", "build", "--target", kind, "--directory", "dist"]
    return subprocess.run(command, cwd=source, env={"PATH": ""}, capture_output=True, text=True)


@pytest.fixture
def unpacked_sdist(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "node_modules" in name]
    subprocess.run(["tar", "xf", sdist], cwd=tmp_path, check=True)
    return tmp_path / sdist.name.removesuffix(".tar.gz")


def test_an_sdist_gives_a_whole_wheel_without_node(unpacked_sdist):
    result = build_without_node(unpacked_sdist, "wheel")
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(next(unpacked_sdist.glob("dist/*.whl"))) as wheel:
        names = "\n".join(wheel.namelist())
    assert "jupyter_gpumem/static/widget.js" in names
    assert "share/jupyter/labextensions/jupyter-gpumem/static/remoteEntry" in names
    assert "etc/jupyter/jupyter_server_config.d/jupyter_gpumem.json" in names


@pytest.mark.parametrize("state", ["edited", "never built"])
def test_stale_javascript_is_never_shipped(unpacked_sdist, state):
    if state == "edited":
        (unpacked_sdist / "labextension" / "src" / "format.ts").write_text("// changed")
    else:
        shutil.rmtree(unpacked_sdist / "jupyter_gpumem" / "static")
    result = build_without_node(unpacked_sdist, "wheel")
    assert result.returncode != 0
    assert "needs Node.js" in result.stderr
    assert not list(unpacked_sdist.glob("dist/*.whl"))


def test_python_and_javascript_have_one_version():
    package = json.loads((ROOT / "labextension" / "package.json").read_text())
    assert package["version"] == jupyter_gpumem.__version__
