"""The agent's parent. Whichever of the two survives kills the tasks, and this one also replaces a dead coordinator."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import signal
import sys
import time

from ..base import ownership, procs, records
from ..base.ownership import Child, Children
from ..protocol import lease, messages
from ..protocol.causes import Cause, Reason
from ..protocol.codec import ProtocolError
from ..protocol.folder import RunFolder
from ..protocol.lease import LeaseState
from ..protocol.messages import Departure, Setup
from ..protocol.paths import AgentFolder, scratch_folder
from ..protocol.programs import PEER, coordinator_command
from . import slurm

SETUP_PATIENCE = 90.0  # a network filesystem may hide the folder for a minute
DISOWNED_AFTER = 150.0  # a new coordinator that knows us writes to us well within this
TAKEOVER_EVERY = 3.0
LOOK_EVERY, LOOK_WHILE_LEAVING = 0.5, 0.1
FILES_PER_TASK, SPARE_FILES = 4, 64
_LAST_WORDS_BYTES = 256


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
    os.environ[PEER] = setup.run_id
    scratch = scratch_folder(setup.run_id, folder.name)
    os.mkdir(scratch, 0o700)
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    ownership.adopt_orphans()
    guardian = os.getpid()  # the agent cannot ask who its parent is, since we may be dead by then
    if (pid := os.fork()) == 0:
        _be_the_agent(folder, setup, scratch, born, guardian)
    Guardian(folder, setup, scratch, pid).run()


def _read_setup(folder: AgentFolder) -> Setup:
    deadline = time.monotonic() + SETUP_PATIENCE
    while not (lines := records.Tail(folder.inbox(folder.latest_inbox())).read()):
        if time.monotonic() > deadline:
            sys.exit(f"outlast: {procs.host_name()} cannot read {folder.path}. Put the run on a shared filesystem.")
        time.sleep(0.2)
    try:
        setup = messages.decode_to_agent(lines[0])
        if not isinstance(setup, Setup):
            raise ProtocolError("its first word is no setup")
    except ProtocolError as error:
        why = messages.mismatch(slurm.node_name() or procs.host_name(), error)
        _say_bye(folder, Departure(Cause.NOT_STARTED, why))
        sys.exit(f"outlast: {why}.")
    return setup


def _say_bye(folder: AgentFolder, departure: Departure) -> None:
    """For an agent that cannot."""
    with contextlib.suppress(OSError), contextlib.closing(records.Appender(folder.outbox)) as outbox:
        outbox.append(records.encode(messages.Bye(departure).to_json()))
        outbox.sync()


def _be_the_agent(folder: AgentFolder, setup: Setup, scratch: str, born: float, guardian: int) -> None:
    from .loop import Agent

    ownership.adopt_orphans()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = FILES_PER_TASK * (setup.cpus or os.cpu_count() or 1) + SPARE_FILES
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


def _clear_up(folder: AgentFolder, setup: Setup, scratch: str) -> None:
    def descendants() -> list[procs.Process]:
        children = procs.children_by_parent(procs.all_pids())
        roots = [root for root in children.get(os.getpid(), ()) if procs.variable(root.pid, PEER) != setup.run_id]
        return [process for root in roots for process in procs.subtree(root, children)]

    ownership.kill_until_gone(descendants)
    for path in (scratch, folder.work):
        shutil.rmtree(path, ignore_errors=True)


class Guardian:
    """Outlives its agent, to clear up after it. It stays until someone else is seen to carry the run on."""

    def __init__(self, folder: AgentFolder, setup: Setup, scratch: str, agent: int) -> None:
        self._folder, self._setup, self._scratch = folder, setup, scratch
        self._children = Children()
        self._agent: Child | None = self._children.add(agent)
        self._agent_process = procs.look(agent)
        self._coordinator: Child | None = None
        self._watcher = lease.Watcher(RunFolder(setup.run_folder).leases)
        self._next_takeover = 0.0
        self._disowned_since: float | None = None
        self._was_terminated = self._has_handed_over = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_term)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        python = self._setup.python
        while self._agent:
            if python:
                self._mind_the_lease(python)
            self._wait(LOOK_EVERY)
        changes = self._watcher.changes
        while python and not (self._was_terminated or self._has_handed_over):
            state = self._mind_the_lease(python)
            is_host = self._coordinator and self._setup.in_job  # a coordinator of our own would die with our job
            is_carried_on = state is LeaseState.LIVE and self._is_owner_seen_alive(changes)
            if not is_host and (state is LeaseState.ENDED or is_carried_on):
                return
            self._wait(LOOK_WHILE_LEAVING)

    def _is_owner_seen_alive(self, changes: int) -> bool:
        watcher = self._watcher
        if watcher.changes > changes or (watcher.content and procs.is_alive(watcher.content.owner)):
            return True
        return self._was_dismissed() and watcher.quiet_for < 2 * lease.BEAT_SECONDS

    def _is_vacated_by(self, child: Child) -> bool:
        self._watcher.look()
        content = self._watcher.content
        return bool(content and content.state is LeaseState.VACANT and content.owner["pid"] == child.pid)

    def _was_dismissed(self) -> bool:
        try:
            with open(self._folder.inbox(self._watcher.number), "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
                return records.encode(messages.Quit().to_json()) in file.read()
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
                self._has_handed_over = self._is_vacated_by(child)
            else:
                self._agent = None
                self._after_the_agent(code)

    def _after_the_agent(self, code: int) -> None:
        if code == 0:
            return
        _clear_up(self._folder, self._setup, self._scratch)
        if code < 0:
            _say_bye(self._folder, Departure(Cause.NODE_LOST, f"its agent was killed by {signal.Signals(-code).name}"))
        else:
            _say_bye(self._folder, Departure(Cause.NODE_LOST, "its agent crashed", Reason.CRASHED))

    def _mind_the_lease(self, python: str) -> LeaseState:
        """End the agent of a run that has no more use for it, and take over a run that has no coordinator."""
        now = time.monotonic()
        try:
            state = self._watcher.look() if os.path.isdir(self._setup.run_folder) else LeaseState.ENDED
        except OSError:
            return LeaseState.LIVE
        if self._folder.latest_inbox() >= self._watcher.number or state is LeaseState.VACANT:
            self._disowned_since = None
        elif self._disowned_since is None:
            self._disowned_since = now
        is_disowned = now - (self._disowned_since or now) > DISOWNED_AFTER
        may_take_over = not (self._coordinator or self._was_terminated) and now >= self._next_takeover
        if self._agent and (state is LeaseState.ENDED or is_disowned):
            self._end_agent()
        elif state is LeaseState.VACANT and may_take_over:
            self._next_takeover = now + TAKEOVER_EVERY
            argv = coordinator_command(python, self._setup.run_folder, self._watcher.number, self._folder.name)
            with contextlib.suppress(OSError):
                self._coordinator = self._children.spawn(argv, os.environ)
        return state
