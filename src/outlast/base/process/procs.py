"""Looking at processes through /proc. Signalling them is the job of `ownership`."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import NamedTuple, TypedDict

_TICKS = os.sysconf("SC_CLK_TCK")
_EXIT_STATUS = 49  # among the fields after the name
_PAGE_MB = os.sysconf("SC_PAGE_SIZE") / 2**20


class Process(NamedTuple):
    """A process as it was when looked at. Its id and `born` together are never another's."""

    pid: int
    name: str
    state: str
    parent: int
    group: int
    session: int
    cpu_seconds: float
    born: int
    rss_mb: float

    @property
    def is_blocked(self) -> bool:
        """In the kernel, perhaps on a hung mount. Reading its memory, as for its variables, may then hang too."""
        return self.state == "D"


class Identity(TypedDict):
    """What tells a process from any other, on any host, also after its id is used again."""

    host: str
    space: str  # the boot and the PID namespace
    pid: int
    born: int | None


def read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def is_running(process: Process) -> bool:
    """Whether one that was seen earlier still is."""
    present = look(process.pid)
    return present is not None and present.born == process.born and present.state != "Z"


def look(pid: int) -> Process | None:
    head, _, rest = read(pid, "stat").rpartition(b") ")
    if not head:
        return None
    fields = rest.split(None, 22)
    name = head.partition(b"(")[2].decode(errors="replace")
    cpu = sum(map(int, fields[11:15])) / _TICKS
    rss = int(fields[21]) * _PAGE_MB
    parent, group, session = map(int, fields[1:4])
    return Process(pid, name, fields[0].decode(), parent, group, session, cpu, int(fields[19]), rss)


def exit_code_while_unreaped(pid: int) -> int | None:
    """For a child of ours whose first thread has ended. It cannot be reaped before all of its threads have."""
    fields = read(pid, "stat").rpartition(b") ")[2].split()
    return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS])) if fields[:1] == [b"Z"] else None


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


def marked(name: str, prefix: str) -> list[Process]:
    """The processes that inherited a marker variable, wherever in the tree they are now. An empty mark is nobody's."""

    def has_mark(pid: int) -> bool:
        return (variable(pid, name) or "").startswith(prefix)

    if not prefix:
        return []
    found = filter(None, map(look, filter(has_mark, all_pids())))
    return [process for process in found if has_mark(process.pid)]  # its id may have changed hands between the looks


def host_name() -> str:
    return os.uname().nodename.partition(".")[0]


@functools.cache
def _pid_space() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()}/{os.readlink('/proc/self/ns/pid')}"


def identity(pid: int) -> Identity:
    process = look(pid)
    return Identity(host=host_name(), space=_pid_space(), pid=pid, born=process.born if process else None)


def find(who: Identity) -> Process | None:
    """That very process, if it lives and can be seen from here."""
    process = look(who["pid"]) if _is_here(who) else None
    return process if process and process.born == who["born"] and process.state != "Z" else None


def is_alive(who: Identity) -> bool | None:
    """None when the process cannot be seen from here."""
    if not _is_here(who):
        return None
    if look(who["pid"]):
        return find(who) is not None
    try:
        os.getsid(who["pid"])
    except ProcessLookupError:
        return False
    return None  # another user's, and /proc hides those


def _is_here(who: Identity) -> bool:
    return who["host"] == host_name() and who["space"] == _pid_space()
