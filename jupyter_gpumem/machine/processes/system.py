"""Single facts about a process: from /proc where there is one, and otherwise from psutil."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Hashable
from typing import NamedTuple

import psutil

HAS_PROC = sys.platform == "linux" and os.path.exists("/proc/self/stat")
_TICKS, _PAGE = (os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")) if HAS_PROC else (1, 1)
_EXITING, _FORKED_WITHOUT_EXEC = 0x4, 0x40
_FIRST_PID_NAMESPACE = "pid:[4026531836]"
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*w?(\.exe)?|(ba|da|z)?sh|node|julia|Rscript", re.I)
_SWITCHES = "[bBdIOPqSuvx]"  # options that take no value
_SCRIPT = re.compile(r"\.(py|sh|js|jl|R)$")
_CONNECTION = re.compile(r"[^\s/\\='\"]*\.json")


class Stat(NamedTuple):
    """What is cheap enough to read for every process."""

    start: int
    ppid: int
    group: int = 0
    session: int = 0
    rss: int | None = None
    cpu_seconds: float | None = None
    page_faults: int = 0
    forked: bool = False
    exiting: bool = False
    lineage: Hashable = None
    terminal: bool = False
    ignores_hangup: bool = False


class Details(NamedTuple):
    """What seldom changes unless a process execs."""

    uid: int | str | None
    user: str | None
    program: str
    name: str
    connection: str | None
    launcher: int | None
    origin: str | None
    hub_user: str | None


def _fields(pid: int) -> list[bytes] | None:
    """Those of /proc/PID/stat from the third on."""
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            fields = os.read(descriptor, 2048).rpartition(b")")[2].split(None, 31)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return fields if len(fields) > 30 else None


def living_thread(pid: int) -> int:
    """A process whose main thread has exited reads as an empty zombie, but lives in the others."""
    fields = _fields(pid) if HAS_PROC else None
    if fields and fields[0] == b"Z":
        with contextlib.suppress(OSError, IndexError):
            return int(os.listdir(f"/proc/{pid}/task")[1])
    return pid


def stat(pid: int) -> Stat | None:
    """None if the process is dead, a zombie, or hidden from us."""
    if not HAS_PROC:
        return _portable_stat(pid)
    own = fields = _fields(pid)
    if own and own[0] == b"Z":
        fields = _fields(living_thread(pid))
    if own is None or fields is None or fields[0] in b"ZX":
        return None
    return Stat(
        int(own[19]),
        int(fields[1]),
        int(fields[2]),
        int(fields[3]),
        int(fields[21]) * _PAGE,
        (int(fields[11]) + int(fields[12])) / _TICKS,
        int(fields[7]),
        bool(int(own[6]) & _FORKED_WITHOUT_EXEC),
        bool(int(fields[6]) & _EXITING),
        # Where the code and the stack start: random at each exec, and kept across a fork.
        (fields[23], fields[25]) if fields[25] != b"0" else fields[2],
        fields[4] != b"0",
        bool(int(fields[30]) & 1),  # the mask of ignored signals, of which SIGHUP is the first
    )


def _portable_stat(pid: int) -> Stat | None:
    try:
        facts = psutil.Process(pid).as_dict(
            ["create_time", "ppid", "status", "memory_info", "cpu_times"]
        )
    except psutil.Error:
        return None
    if facts["status"] == psutil.STATUS_ZOMBIE or facts["create_time"] is None:
        return None
    memory, times = facts["memory_info"], facts["cpu_times"]
    return Stat(
        start=round(facts["create_time"] * 100),
        ppid=facts["ppid"] or 0,
        rss=memory and memory.rss,
        cpu_seconds=times and times.user + times.system,
        lineage=pid,
    )


def is_hidden(pid: int) -> bool:
    """Whether a process exists although /proc keeps it from us (hidepid)."""
    if not HAS_PROC or os.access(f"/proc/{pid}/stat", os.R_OK):
        return False
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    except OSError:
        pass
    return True


def process_of_thread(pid: int) -> int:
    """Some drivers list the thread that created the context."""
    if not HAS_PROC:
        return pid
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"Tgid:"):
                return int(line.split()[1])
    return pid


def _pid_namespace(pid: int | str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return None


@functools.cache
def in_container() -> bool:
    return _pid_namespace("self") not in (None, _FIRST_PID_NAMESPACE)


def details(pid: int) -> Details | None:
    wanted = ["name", "cmdline", "environ", "username", *(["uids"] if psutil.POSIX else [])]
    thread = living_thread(pid)
    try:
        facts = psutil.Process(thread).as_dict(wanted)
    except (psutil.Error, OSError):
        return None
    command, environment = facts["cmdline"] or [], facts["environ"] or {}
    program, name = describe(command, facts["name"] or "unknown process")
    launcher = environment.get("JPY_PARENT_PID", "")
    # On Windows the variable is a handle, and in another namespace it is not a pid of ours.
    ours = (
        sys.platform != "win32"
        and re.fullmatch("[1-9][0-9]{0,8}", launcher)
        and _pid_namespace(thread) == _pid_namespace("self")
    )
    return Details(
        uid=facts["uids"].real if facts.get("uids") else facts["username"],
        user=facts["username"],
        program=program,
        name=_unicode(name),
        connection=_connection(command, launched=bool(launcher) and _leads_a_session(pid)),
        launcher=int(launcher) if ours else None,
        origin=_unicode(environment.get("JPY_SESSION_NAME", "")) or None,
        hub_user=_unicode(environment.get("JUPYTERHUB_USER", "")) or None,
    )


def _unicode(text: str) -> str:
    return text.encode(errors="replace").decode()


def _leads_a_session(pid: int) -> bool:
    found = stat(pid)
    return found is not None and found.session == pid


def describe(command: list[str], short_name: str) -> tuple[str, str]:
    """A process's program, and its program and script. Arguments can be secrets."""
    rewritten = not command or not command[0] or " " in command[0]
    program = short_name if rewritten else os.path.basename(command[0])
    if not _INTERPRETER.fullmatch(program):
        return program, program
    words, plain = iter(command[1:]), True
    for word in words:
        if module := re.fullmatch(f"-{_SWITCHES}*m(.*)", word):
            return program, f"{program} -m {module[1] or next(words, '')}"
        if re.match(f"-{_SWITCHES}*c|-[a-zA-Z]*[ce]$|-$|--eval", word):  # code, not a script
            break
        if word in ("-W", "-X", "-o"):
            next(words, None)
        elif word.startswith("-"):
            plain = plain and bool(re.fullmatch(f"-{_SWITCHES}+", word))
        elif plain or _SCRIPT.search(word):  # otherwise it may be an unknown option's value
            return program, f"{program} {os.path.basename(word)}"
    return program, program


def _connection(command: list[str], *, launched: bool) -> str | None:
    """The connection file of an ipykernel, or of whatever Jupyter has launched as a kernel."""
    line = " ".join(command)
    files: list[str] = _CONNECTION.findall(line) if ".json" in line else []
    if files and re.search(r"(-m |/)ipykernel(_launcher)?(\.py)? ", line):
        return files[0]
    return next((name for name in files if launched and name.startswith("kernel-")), None)
