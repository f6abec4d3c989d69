"""The one owner of processes. A bare pid may by now be a stranger's, so none is ever signalled.

There are two proofs that a process is the one we mean. A `Process` has its start time, which is checked through a
handle that cannot pass to another process. A `Child` has a process group, whose number cannot be given out again while
the group holds a child that only we can reap.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import resource
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from . import procs
from .procs import Identity, Process
from .spawn import spawn

KILL_PATIENCE = 5.0
_PR_SET_CHILD_SUBREAPER = 36
_SYS_PIDFD_SEND_SIGNAL = 424  # called by number, since conda's Python is built without it


def send(process: Process, number: int) -> None:
    """Signal a process that was seen earlier, unless it has gone since."""
    try:
        handle = os.open(f"/proc/{process.pid}", os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return
    try:
        present = procs.look(process.pid)
        if present and present.born == process.born and not _send_through(handle, number):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(process.pid, number)
    finally:
        os.close(handle)


def _send_through(handle: int, number: int) -> bool:
    """False where the call is missing or filtered out, as before Linux 5.1. There the start time has to do."""
    import ctypes

    result = libc().syscall(_SYS_PIDFD_SEND_SIGNAL, handle, int(number), None, 0)
    return bool(result == 0 or ctypes.get_errno() == errno.ESRCH)


def kill_until_gone(find: Callable[[], list[Process]]) -> bool:
    """Kill what `find` returns until it returns nothing, since a dying process may have forked."""
    deadline = time.monotonic() + KILL_PATIENCE
    while living := [process for process in find() if process.state != "Z"]:
        if time.monotonic() > deadline:
            return False
        for process in living:
            send(process, signal.SIGKILL)
        time.sleep(0.01)
    return True


def end_agent_of(who: Identity) -> None:
    """End an agent that does not answer. Its guardian `who`, woken if it was stopped too, then kills the tasks."""
    guardian = procs.find(who)
    if guardian is None:
        return
    for child in procs.children_by_parent(procs.all_pids()).get(guardian.pid, ()):
        if procs.read(child.pid, "cmdline") == procs.read(guardian.pid, "cmdline"):
            send(child, signal.SIGKILL)
    send(guardian, signal.SIGCONT)


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies, so that none escapes."""
    libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


@functools.cache
def libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def signal_group(group: int, number: int) -> None:
    """Signal a process group, if one of our own children is still in it."""
    if _holds_our_child(group):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def signal_own_group(number: int) -> None:
    """For a process that leads a session, and stands in for its terminal."""
    os.killpg(0, number)


def _holds_our_child(group: int) -> bool:
    try:
        os.waitid(os.P_PGID, group, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


class Child:
    """A process that we started in a group of its own. Once that group is empty, its number is never used again."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.has_group = True  # it runs, or has left something of ours in its group

    def signal_group(self, number: int) -> None:
        if self.has_group:
            signal_group(self.pid, number)


class Exit(NamedTuple):
    """How a child ended. A `code` of -N is signal N."""

    child: Child
    code: int
    usage: resource.struct_rusage


class Children:
    """Starts and reaps all of this process's children. Nothing else here may wait for one."""

    def __init__(self) -> None:
        self._running: dict[int, Child] = {}
        self._outlived: list[Child] = []  # reaped, with others left in their groups

    def spawn(
        self, argv: list[str], env: Mapping[str, str], output: int | None = None, input: int | None = None
    ) -> Child:
        return self.add(spawn(argv, env, output, input))

    def add(self, pid: int) -> Child:
        """Take charge of a child that was just forked."""
        if self._outlived:
            self._release_empty_groups(reused=pid)
        child = self._running[pid] = Child(pid)
        return child

    def reap(self) -> Iterator[Exit]:
        """The children that have ended. Adopted orphans are reaped too, in silence."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                pid = 0
            if self._outlived:
                self._release_empty_groups()
            if pid == 0:
                return
            if child := self._running.pop(pid, None):
                child.has_group = _holds_our_child(pid)
                if child.has_group:
                    self._outlived.append(child)
                yield Exit(child, os.waitstatus_to_exitcode(status), usage)

    def _release_empty_groups(self, reused: int | None = None) -> None:
        for child in self._outlived:
            child.has_group = child.pid != reused and _holds_our_child(child.pid)
        self._outlived = [child for child in self._outlived if child.has_group]
