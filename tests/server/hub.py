"""A real JupyterHub on loopback, with a server each for alice and bob."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import requests

from tests.support import ROOT, missing, wait_for
from tests.support.server import TOKEN, Server

_PROXY = ROOT / "labextension" / "node_modules" / ".bin" / "configurable-http-proxy"
_UIDS = {"alice": 61001, "bob": 61002}  # which need no accounts

_CONFIG = """
import os
from jupyterhub.spawner import SimpleLocalProcessSpawner

class Spawner(SimpleLocalProcessSpawner):
    def user_env(self, env):
        folders = {{
            variable: os.path.join(self.home_dir, variable.lower())
            for variable in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
        }}
        if uid := {uids}.get(self.user.name):
            folders["JUPYTER_GPUMEM_RUNTIME_DIR"] = os.path.join(self.home_dir, "run")
            self.popen_kwargs = dict(user=uid, group=uid, extra_groups=[])
        return super().user_env(env | {environment} | folders)

c.JupyterHub.bind_url = "http://127.0.0.1:{ports[0]}"
c.JupyterHub.hub_bind_url = "http://127.0.0.1:{ports[1]}"
c.ConfigurableHTTPProxy.api_url = "http://127.0.0.1:{ports[2]}"
c.ConfigurableHTTPProxy.command = ["{proxy}"]
c.JupyterHub.last_activity_interval = 0
c.JupyterHub.authenticator_class = "null"
c.Authenticator.allowed_users = {{"alice", "bob"}}
c.JupyterHub.services = [dict(name="test", api_token="{token}")]
c.JupyterHub.load_roles = [
    dict(name="test", services=["test"], scopes=["admin:users", "admin:servers", "tokens", "proxy"])
]
c.JupyterHub.spawner_class = Spawner
c.Spawner.home_dir_template = "{folder}/home/{{username}}"
c.Spawner.cmd = ["{python}", "-m", "jupyterhub.singleuser", "--allow-root"]
c.Spawner.http_timeout = 120
"""


class _Client(Server):
    """The same requests, to a server that something else has started."""

    def __init__(self, machine, url, token, runtime=None):
        self.machine, self.url, self._runtime, self._clients = machine, url, runtime, []
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.headers["Authorization"] = f"token {token}"


class Hub(_Client):
    def __init__(self, machine, *, shared_account):
        if not _PROXY.exists():
            missing("no configurable-http-proxy: run npm ci in labextension")
        python, environment = sys.executable, machine.env(JUPYTERHUB_ACTIVITY_INTERVAL="1")
        if not shared_account:
            python, environment = _open_to_other_accounts(machine, environment)
        ports = _free_ports(3)
        config = _CONFIG.format(
            uids={} if shared_account else _UIDS,
            environment=environment,
            ports=ports,
            proxy=_PROXY,
            token=TOKEN,
            folder=machine.folder,
            python=python,
        )
        (machine.folder / "jupyterhub_config.py").write_text(config)
        self._log = machine.folder / "hub.log"
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "jupyterhub"]
            self.process = machine.spawn(command, stdout=log, stderr=subprocess.STDOUT)
        self._root = f"http://127.0.0.1:{ports[0]}"
        super().__init__(machine, f"{self._root}/hub/", TOKEN)
        wait_for(lambda: self.process.poll() is not None or "now running" in self.log(), 90)
        assert self.process.poll() is None, self.log()

    def start_user(self, name):
        self.api("POST", f"api/users/{name}/server")

        def ready():
            servers = self.api("GET", f"api/users/{name}")["servers"]
            assert servers, self.log()
            return servers[""]["ready"]

        wait_for(ready, 120)
        token = self.api("POST", f"api/users/{name}/tokens")["token"]
        runtime = self.machine.folder / "home" / name / "jupyter_runtime_dir"
        self._clients.append(_Client(self.machine, f"{self._root}/user/{name}/", token, runtime))
        return self._clients[-1]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in listeners]


def _open_to_other_accounts(machine, environment):
    """An interpreter and an environment in which other accounts can use this machine."""
    if os.getuid() != 0:
        pytest.skip("only root can start servers under other accounts")
    libraries = Path(environment["LD_PRELOAD"].split(":")[0]).parent
    copy = shutil.copytree(libraries, machine.folder / "libraries")
    for name in _UIDS:
        (machine.folder / "home" / name).mkdir(parents=True)
        os.chown(machine.folder / "home" / name, _UIDS[name], _UIDS[name])
    machine.folder.chmod(0o755)
    for path in [machine.folder / "sim", *(machine.folder / "sim").rglob("*")]:
        path.chmod(0o777)
    environment = {
        name: value.replace(str(libraries), str(copy)) for name, value in environment.items()
    } | {
        "PYTHONPATH": os.pathsep.join(
            [environment["PYTHONPATH"], str(ROOT), sysconfig.get_path("purelib")]
        ),
        "JUPYTER_CONFIG_PATH": str(Path(sys.prefix, "etc", "jupyter")),
    }
    # This interpreter may live in root's home, and then the system's stands in.
    for python in (sys.executable, f"/usr/bin/python3.{sys.version_info.minor}"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = [python, "-c", "import jupyter_gpumem, jupyterhub, zmq"]
            machine.run(command, env=environment, user=_UIDS["alice"], check=True)
            return python, environment
    pytest.skip("other accounts cannot run this environment")
