"""The steps of which the tests' jobs are made. A job runs as `python NAME.py`."""

import ctypes
import json
import os
import signal
import time


def start_cuda():
    cuda = ctypes.CDLL("libcuda.so.1")
    assert cuda.cuInit(0) == 0
    return cuda


def hold(mib, gpu=0):
    cuda, context, address = start_cuda(), ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(mib << 20)) == 0


def rest():
    time.sleep(600)
    os._exit(0)


def spin():
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        pass
    os._exit(0)


def fork(prepare=lambda: None, then=rest):
    """Fork a worker, and return its pid once it is prepared."""
    waiting, prepared = os.pipe()
    if pid := os.fork():
        os.close(prepared)
        os.read(waiting, 1)
        return pid
    prepare()
    os.write(prepared, b".")
    return then()


def daemonise():
    if os.fork():
        os._exit(0)
    os.setsid()
    if os.fork():
        os._exit(0)


def ignore_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def end_main_thread():
    """The process then reads as a zombie, and lives on."""
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, libc.sleep, ctypes.c_void_p(600))
    libc.syscall({"x86_64": 60, "aarch64": 93}[os.uname().machine], 0)


def tell(value=None):
    print(json.dumps(os.getpid() if value is None else value), flush=True)


def die():
    os.kill(os.getpid(), signal.SIGKILL)
