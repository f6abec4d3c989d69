"""The agent's parent. Whichever of the two survives kills the tasks, and this one also replaces a dead coordinator."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import time

from ..base import lease, ownership, procs, records
from ..base.ownership import Child, Children
from ..base.records import Json
from .layout import PEER, AgentFolder, python_command, scratch_folder

DISOWNED_AFTER = 150.0  # a new coordinator that knows us writes to us well within this


def main() -> None:
    born = time.monotonic()
    folder = AgentFolder(sys.argv[1])
    setup = _read_setup(folder)
    try:
        # A job that Slurm starts twice must work once.
        fd = os.open(folder.claim, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    except FileExistsError:
        sys.exit(f"outlast: agent {folder.name} has been started before; this copy does nothing")
    records.write_all(fd, records.encode(procs.identity(os.getpid())))
    os.close(fd)
    os.environ[PEER] = setup["run_id"]
    scratch = scratch_folder(setup["run_id"], folder.name)
    os.mkdir(scratch, 0o700)
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    ownership.adopt_orphans()
    guardian = os.getpid()  # the agent cannot ask who its parent is, since we may be dead by then
    if (pid := os.fork()) == 0:
        _be_the_agent(folder, setup, scratch, born, guardian)
    Guardian(folder, setup, scratch, pid).run()


def _read_setup(folder: AgentFolder) -> Json:
    deadline = time.monotonic() + 90  # a network filesystem may hide the folder for a minute
    while not (messages := records.Tail(folder.inbox(folder.latest_inbox())).read()):
        if time.monotonic() > deadline:
            sys.exit(f"outlast: {procs.host_name()} cannot read {folder.path}. Put the run on a shared filesystem.")
        time.sleep(0.2)
    return dict(messages[0])


def _be_the_agent(folder: AgentFolder, setup: Json, scratch: str, born: float, guardian: int) -> None:
    import resource

    from .loop import Agent

    ownership.adopt_orphans()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * (setup["cpus"] or os.cpu_count() or 1) + 64
    if wanted > soft > 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
    code = 1
    try:
        Agent(folder, setup, scratch, born, guardian).run()
        code = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        _clear_up(folder, setup, scratch)
        os._exit(code)


def _clear_up(folder: AgentFolder, setup: Json, scratch: str) -> None:
    def descendants() -> list[procs.Process]:
        children = procs.children_by_parent(procs.all_pids())
        roots = [root for root in children.get(os.getpid(), ()) if procs.variable(root.pid, PEER) != setup["run_id"]]
        return [process for root in roots for process in procs.subtree(root, children)]

    ownership.kill_until_gone(descendants)
    for path in (scratch, folder.work):
        shutil.rmtree(path, ignore_errors=True)


class Guardian:
    def __init__(self, folder: AgentFolder, setup: Json, scratch: str, agent: int) -> None:
        self._folder, self._setup, self._scratch = folder, setup, scratch
        self._children = Children()
        self._agent: Child | None = self._children.add(agent)
        self._agent_process = procs.look(agent)
        self._coordinator: Child | None = None
        self._watcher = lease.Watcher(os.path.join(setup["run"], "leases")) if setup["python"] else None
        self._next_takeover = 0.0
        self._disowned_since: float | None = None
        self._was_terminated = self._has_handed_over = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_term)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        while self._agent:
            self._mind_the_lease()
            self._wait(0.5)
        # Leave only once someone else is seen to carry the run on. A coordinator of our own dies with our job.
        changes = self._watcher.changes if self._watcher else 0
        while self._watcher and not (self._was_terminated or self._has_handed_over):
            state = self._mind_the_lease()
            is_host = self._coordinator and self._setup["in_slurm"]
            if not is_host and (state == lease.ENDED or (state == lease.LIVE and self._is_seen_alive(changes))):
                return
            self._wait(0.1)

    def _is_seen_alive(self, changes: int) -> bool:
        assert self._watcher is not None
        owner = (self._watcher.content or {}).get("owner")
        return self._was_dismissed() or self._watcher.changes > changes or bool(owner and procs.is_alive(owner))

    def _is_vacated_by(self, pid: int) -> bool:
        assert self._watcher is not None
        self._watcher.look()
        content = self._watcher.content
        return bool(content and content["state"] == lease.VACANT and content["owner"]["pid"] == pid)

    def _was_dismissed(self) -> bool:
        assert self._watcher is not None
        try:
            with open(self._folder.inbox(self._watcher.number), "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 200))
                return b'"quit"' in file.read() and self._watcher.quiet_for < 2 * lease.BEAT_SECONDS
        except OSError:
            return False

    def _on_term(self, _number: int, _frame: object) -> None:
        self._was_terminated = True
        self._end_agent()

    def _end_agent(self) -> None:
        if self._agent_process:
            ownership.send(self._agent_process, signal.SIGTERM)

    def _wait(self, seconds: float) -> None:
        signal.sigtimedwait([signal.SIGCHLD], seconds)
        for child, code, _ in self._children.reap():
            if child is self._coordinator:
                self._coordinator = None
                self._has_handed_over = self._is_vacated_by(child.pid)
            else:
                self._agent = None
                self._after_the_agent(code)

    def _after_the_agent(self, code: int) -> None:
        if code == 0:
            return
        _clear_up(self._folder, self._setup, self._scratch)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "crashed"
        with contextlib.suppress(OSError):
            outbox = records.Appender(self._folder.outbox)
            outbox.append(records.encode({"t": "bye", "cause": "node_lost", "why": f"its agent {how}"}))
            outbox.sync()

    def _mind_the_lease(self) -> str:
        if self._watcher is None:
            return lease.LIVE
        now = time.monotonic()
        try:
            state = self._watcher.look() if os.path.isdir(self._setup["run"]) else lease.ENDED
        except OSError:
            return lease.LIVE
        if self._folder.latest_inbox() >= self._watcher.number or state == lease.VACANT:
            self._disowned_since = None
        elif self._disowned_since is None:
            self._disowned_since = now
        if self._agent and (state == lease.ENDED or now - (self._disowned_since or now) > DISOWNED_AFTER):
            self._end_agent()
        elif state == lease.VACANT and not (self._coordinator or self._was_terminated) and now >= self._next_takeover:
            self._next_takeover = now + 3
            self._take_over(self._watcher.number)
        return state

    def _take_over(self, after: int) -> None:
        argv = python_command(self._setup["python"], "outlast.coordinator.main", isolated=False)
        argv += [self._setup["run"], str(after), f"--host={self._folder.name}"]
        with contextlib.suppress(OSError):
            self._coordinator = self._children.spawn(argv, os.environ)
