"""Running the user's code so that it prints nothing, writes nothing and draws no random numbers."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import os
import random
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from .stand_ins import CannotReplayError

_WRITES = os.O_WRONLY | os.O_RDWR
_FILES = ("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "shutil.rmtree")
_PROCESSES = ("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn", "os.kill")
_BLOCKED = {
    **dict.fromkeys(("open", *_FILES), "it writes a file"),
    **dict.fromkeys(_PROCESSES, "it starts or signals a process"),
    **dict.fromkeys(("os.putenv", "os.unsetenv", "os.chdir"), "it changes the environment"),
    "socket.connect": "it uses the network",
    "builtins.input": "it asks for input",
}
_threads: set[int] = set()


def forbid(reason: str) -> None:
    """Raise on a thread that is in quarantine, unless a module is setting itself up."""
    if threading.get_ident() in _threads:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        if "<frozen importlib._bootstrap>" not in files:
            raise CannotReplayError(reason)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _threads and event in _BLOCKED and (event != "open" or arguments[2] & _WRITES):
        forbid(_BLOCKED[event])


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)  # which cannot be removed


@contextlib.contextmanager
def random_states() -> Iterator[None]:
    """Put those of Python and NumPy back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if generator := sys.modules.get("numpy.random"):
            stack.callback(generator.set_state, generator.get_state())
        yield


@contextlib.contextmanager
def quarantined() -> Iterator[None]:
    _listen()
    with contextlib.ExitStack() as stack:
        stack.enter_context(random_states())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.callback(_threads.discard, threading.get_ident())
        _threads.add(threading.get_ident())
        yield
