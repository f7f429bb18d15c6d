"""Peers, browser tabs and table rows. The machines, servers and kernels are the tests' own."""

import contextlib
import http.client
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

import websocket

from scripts import environments
from tests.support.machine import Machine
from tests.support.server import TOKEN, Server

TIMES = "\N{MULTIPLICATION SIGN}"
POLL = "gpumem/snapshot?no_track_activity=1"
POLL_SECONDS = 2.0
WITHOUT_US = "--ServerApp.jpserver_extensions=jupyter_gpumem=False"
_CHART_MILLISECONDS = 100  # nvdashboard's default


def row(measure: str, ours: str, peer: str, target: str, *, met: bool) -> None:
    print(f"| {measure} | {ours} | {peer} | {target} | {'met' if met else 'missed'} |", flush=True)


def peer(name: str, package: str) -> str:
    """The interpreter of an environment that has a peer, installed from PyPI if need be."""
    with contextlib.redirect_stdout(sys.stderr):
        return str(environments.prepare(f"peers-{name}", [package]))


def nvdashboard() -> str:
    return peer("nvdashboard", "jupyterlab-nvdashboard")


def serve(stack: contextlib.ExitStack, machine: Machine, *arguments: str, **options) -> Server:
    """A server with one notebook open."""
    server = Server(machine, *arguments, **options)
    stack.callback(server.close)
    server.start_session("a.ipynb")
    return server


class Connection:
    """A kept-alive connection that adds far less to a request than `requests` does."""

    def __init__(self, server: Server, timeout: float = 30) -> None:
        self._http = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=timeout)
        self.close = self._http.close

    def get(self, path: str) -> float:
        """How long the answer took."""
        start = time.perf_counter()
        self._http.request("GET", f"/{path}", headers={"Authorization": f"token {TOKEN}"})
        response = self._http.getresponse()
        response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}")
        return time.perf_counter() - start


@contextlib.contextmanager
def _in_background(work: Callable[[threading.Event], None]) -> Iterator[None]:
    done = threading.Event()
    thread = threading.Thread(target=work, args=[done], daemon=True)
    thread.start()
    try:
        yield
        if not thread.is_alive():
            raise RuntimeError("a tab stopped during the measurement")
    finally:
        done.set()
        thread.join(30)


def panel(server: Server, delay: float = 0.0) -> contextlib.AbstractContextManager[None]:
    """A tab with our panel open."""

    def poll(done: threading.Event) -> None:
        due = time.monotonic() + delay
        with contextlib.closing(Connection(server)) as connection:
            while not done.wait(max(0.0, due - time.monotonic())):
                connection.get(POLL)
                due += POLL_SECONDS

    return _in_background(poll)


def chart(server: Server) -> contextlib.AbstractContextManager[None]:
    """A tab with nvdashboard's GPU Resources chart open."""
    url = f"ws{server.url.removeprefix('http')}nvdashboard/gpu_resource"
    socket = websocket.create_connection(
        url, header=[f"Authorization: token {TOKEN}"], timeout=30, http_no_proxy=["*"]
    )
    socket.send(json.dumps({"updateFrequency": _CHART_MILLISECONDS, "isPaused": False}))
    if "status" not in socket.recv() or "gpu_memory_total" not in socket.recv():
        raise RuntimeError("nvdashboard sends no figures")
    socket.settimeout(0.5)

    def listen(done: threading.Event) -> None:
        while not done.is_set():
            with contextlib.suppress(websocket.WebSocketTimeoutException):
                socket.recv()
        socket.shutdown()

    return _in_background(listen)
