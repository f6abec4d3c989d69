"""Looking at processes through /proc, and signalling them by id."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE_MB = os.sysconf("SC_PAGE_SIZE") / 2**20


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    session: int
    cpu_seconds: float
    born: int
    rss_mb: float


def read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def look(pid: int) -> Process | None:
    head, _, rest = read(pid, "stat").rpartition(b") ")
    if not head:
        return None
    fields = rest.split(None, 22)
    name = head.partition(b"(")[2].decode(errors="replace")
    cpu = sum(map(int, fields[11:15])) / _TICKS
    rss = int(fields[21]) * _PAGE_MB
    return Process(pid, name, fields[0].decode(), int(fields[1]), int(fields[3]), cpu, int(fields[19]), rss)


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children_by_parent(pids: Iterable[int]) -> dict[int, list[Process]]:
    children: dict[int, list[Process]] = {}
    for process in filter(None, map(look, pids)):
        children.setdefault(process.parent, []).append(process)
    return children


def subtree(root: Process, children: dict[int, list[Process]]) -> list[Process]:
    found = [root]
    for process in found:
        found += children.get(process.pid, ())
    return found


def variable(pid: int, name: str) -> str | None:
    """A variable of the environment that the process started with."""
    _, found, rest = (b"\0" + read(pid, "environ")).partition(b"\0%b=" % name.encode())
    return rest.partition(b"\0")[0].decode(errors="replace") if found else None


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_until_gone(find: Callable[[], list[Process]], patience: float = 5) -> bool:
    """Kill what `find` returns until it returns nothing, since a dying process may have forked."""
    deadline = time.monotonic() + patience
    while living := [process for process in find() if process.state != "Z"]:
        if time.monotonic() > deadline:
            return False
        for process in living:
            send(process.pid, signal.SIGKILL)
        time.sleep(0.01)
    return True


def marked(name: str, prefix: str) -> list[Process]:
    """The processes that inherited a marker variable, wherever in the process tree they are now."""
    pids = [pid for pid in all_pids() if (variable(pid, name) or "").startswith(prefix)]
    return list(filter(None, map(look, pids)))


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies, so that none escapes."""
    import ctypes

    pr_set_child_subreaper = 36
    ctypes.CDLL(None).prctl(pr_set_child_subreaper, 1, 0, 0, 0)


def host_name() -> str:
    return os.uname().nodename.partition(".")[0]


@functools.cache
def _pid_space() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()}/{os.readlink('/proc/self/ns/pid')}"


def identity(pid: int) -> dict[str, Any]:
    """What tells a process from any other, on any host, also after its id is used again."""
    process = look(pid)
    return {"host": host_name(), "space": _pid_space(), "pid": pid, "born": process.born if process else None}


def is_alive(who: dict[str, Any]) -> bool | None:
    """None when the process cannot be seen from here."""
    if who["host"] != host_name() or who["space"] != _pid_space():
        return None
    process = look(who["pid"])
    if process:
        return process.born == who["born"] and process.state != "Z"
    try:
        os.kill(who["pid"], 0)
    except PermissionError:  # another user's, and /proc hides those
        return None
    except ProcessLookupError:
        pass
    return False


def end_guardian(who: dict[str, Any]) -> None:
    """End an agent that does not answer. Its guardian, woken if it was stopped too, then kills the tasks."""
    if is_alive(who):
        for child in children_by_parent(all_pids()).get(who["pid"], ()):
            if read(child.pid, "cmdline") == read(who["pid"], "cmdline"):
                send(child.pid, signal.SIGKILL)
        send(who["pid"], signal.SIGCONT)
