"""The agent's parent. Whichever of the two survives kills the tasks, and this one also replaces a dead coordinator."""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ..base.clock import SYSTEM_CLOCK
from ..base.io import records
from ..base.io.retry import SHOWS_WITHIN, VISIBLE_WITHIN, look_again_for, patiently
from ..base.process import ownership, procs
from ..base.process.ownership import Child, Children
from ..base.process.signals import USER_SIGNALS, signal_name
from ..protocol import messages
from ..protocol.backend import requeued_agent
from ..protocol.causes import Cause, Reason
from ..protocol.codec import ProtocolError
from ..protocol.messages import Departure, Setup
from ..protocol.programs import PEER, TIME_IS_ENDING, coordinator_command
from ..rundir import lease
from ..rundir.folder import RunFolder
from ..rundir.lease import LeaseState
from ..rundir.location import Whereabouts
from ..rundir.paths import STARTS_AGAIN, AgentFolder, scratch_folder
from .launch import containers
from .node.scratch import Scratch
from .schedulers.registry import job_for, node_name

DISOWNED_AFTER = 150.0  # a new coordinator that knows us writes to us well within this
TAKEOVER_EVERY = 3.0
POLL_EVERY, POLL_WHILE_LEAVING = 0.5, 0.1
# A lease that keeps beating is polled less often: after this share of the calm so far, but so often in its timeout.
SHARE_OF_THE_CALM, POLLS_TO_A_TIMEOUT = 0.5, 2.5
FILES_PER_TASK, SPARE_FILES = 4, 64
SLOW_POLL = 2.0  # at the lease, which shows that the folder has hung
BEYOND_THE_OUTAGE = 20.0  # for the agent to leave by itself, if it can
SCRIPT_FAILED = 3  # the exit status of a sound agent whose batch script has failed, for Slurm's records and mail
_INBOX_END_BYTES = 256  # in which a `Quit` is looked for


class _Context(NamedTuple):
    """What an agent and its guardian both work with."""

    folder: AgentFolder
    setup: Setup
    scratch: Scratch
    is_gone: Callable[[], bool]  # whether the run's folder is. Raises OSError while there is no telling

    def is_in_place(self) -> bool:
        """Whether the folder's paths are still our run's."""
        with contextlib.suppress(OSError):
            return not self.is_gone()
        return False


def main() -> None:
    born = time.monotonic()
    folder = AgentFolder(sys.argv[1])
    setup = _read_setup(folder)
    try:
        context = _claim_folder(_folder_of_this_start(folder, setup), setup)
    except OSError as error:
        name = node_name(setup.node)
        why = f"{name} cannot write to {os.path.dirname(error.filename or folder.claim)} ({error.strerror})"
        _say(folder, messages.Heartbeat(name), messages.Bye(Departure(Cause.NOT_STARTED, why)))
        sys.exit(f"outlast: {why}.")
    os.environ[PEER] = setup.run_id
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    for number in USER_SIGNALS:  # not ignored, which tasks would inherit
        signal.signal(number, lambda *_: None)
    ownership.adopt_orphans()
    guardian = os.getpid()  # the agent cannot ask who its parent is, since we may be dead by then
    if (pid := os.fork()) == 0:
        if context.folder is not folder:  # meanwhile the guardian starts a coordinator, if there is none to write it
            context = context._replace(setup=_read_setup(context.folder, setup.outage))
        _be_the_agent(context, born, guardian)
    keeper = Guardian(context, pid)
    keeper.run()
    sys.exit(int(keeper.has_script_failed))


def _folder_of_this_start(first: AgentFolder, setup: Setup) -> AgentFolder:
    """Each time that a job has been requeued, it has the next agent's. The coordinator may not have made that yet."""
    folder = first
    for number in range(1, job_for(setup).restarts + 1) if setup.may_be_requeued else ():
        following = AgentFolder(requeued_agent(first.path, number))
        if not (os.path.exists(folder.claim) or os.path.exists(following.path)):
            break
        folder = following
    if folder is not first:
        print(STARTS_AGAIN, flush=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder.path, 0o755)
    return folder


def _claim_folder(folder: AgentFolder, setup: Setup) -> _Context:
    patience = min(setup.outage, VISIBLE_WITHIN)
    try:
        # A job that Slurm starts twice must work once.
        patiently(lambda: os.close(os.open(folder.claim, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)), patience, 0)
    except FileExistsError:
        sys.exit(f"outlast: agent {folder.name} has been started before; this copy does nothing")
    patiently(lambda: records.write_at(folder.claim, 0, records.encode(procs.identity(os.getpid()))), patience, 0)
    scratch = Scratch(scratch_folder(setup.run_id, folder.name))
    if setup.remote:
        return _Context(folder, setup, scratch, is_gone=lambda: False)
    whereabouts = patiently(lambda: Whereabouts(setup.run_folder, setup.run_id), patience)
    return _Context(folder, setup, scratch, whereabouts.is_gone)


def _read_setup(folder: AgentFolder, patience: float = 0) -> Setup:
    began = time.monotonic()
    while not (lines := (inbox := records.Tail(folder.inbox(folder.latest_inbox()))).read()):
        is_missing = isinstance(inbox.error, FileNotFoundError)
        if time.monotonic() - began > max(patience, SHOWS_WITHIN if is_missing else VISIBLE_WITHIN):
            sys.exit(f"outlast: {procs.host_name()} cannot read {folder.path}. Put the run on a shared filesystem.")
        look_again_for(folder.outbox)
        time.sleep(0.2)
    try:
        setup = messages.decode_to_agent(lines[0])
        if not isinstance(setup, Setup):
            raise ProtocolError("its first message is not a setup")
    except ProtocolError as error:
        why = messages.mismatch(node_name(), error)
        _say(folder, messages.Bye(Departure(Cause.NOT_STARTED, why)))
        sys.exit(f"outlast: {why}.")
    return setup


def _say(folder: AgentFolder, *said: messages.FromAgent) -> None:
    """Write to the outbox in place of an agent that never started, or has died."""
    with contextlib.suppress(OSError):
        records.append_to(folder.outbox, b"".join(records.encode(message.to_json()) for message in said))


def _be_the_agent(context: _Context, born: float, guardian: int) -> None:
    gc.disable()  # importing makes no garbage
    from .backlog import Backlog
    from .loop import Agent

    gc.freeze()
    gc.enable()
    ownership.adopt_orphans()
    _raise_file_limit(context.setup.cpus or os.cpu_count() or 1)
    code = 1
    try:
        backlog = Backlog(context.folder, context.is_gone, SYSTEM_CLOCK)
        agent = Agent(backlog, context.setup, context.scratch, SYSTEM_CLOCK, born, guardian)
        agent.run()
        code = SCRIPT_FAILED if agent.has_script_failed else 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        _clear_up(context)
        os._exit(code)


def _raise_file_limit(cpus: int) -> None:
    """To what a task on each CPU needs, as far as the hard limit allows. A limit below 0 is no limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = FILES_PER_TASK * cpus + SPARE_FILES
    if wanted > soft > 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))


def _kill_tasks(spared_run: str | None) -> None:
    """All that descends from us, but for that run's own agent and coordinator."""

    def descendants() -> list[procs.Process]:
        children = procs.children_by_parent(procs.all_pids())
        roots = children.get(os.getpid(), [])
        roots = [root for root in roots if not spared_run or procs.variable(root.pid, PEER) != spared_run]
        return [process for root in roots for process in procs.subtree(root, children)]

    ownership.kill_until_gone(descendants)


def _clear_up(context: _Context) -> None:
    containers.remove_all(context.scratch.path)  # first, since Podman needs its own processes for that
    _kill_tasks(context.setup.run_id)
    context.scratch.remove()
    if context.is_in_place():
        shutil.rmtree(context.folder.work, ignore_errors=True)


class Guardian:
    """Outlives its agent, to clear up after it. It stays until someone else is seen to carry the run on."""

    def __init__(self, context: _Context, agent: int) -> None:
        self._context, self._folder, self._setup = context, context.folder, context.setup
        self._seconds_in_vain = 0  # for which the folder has failed, or the run could not be carried on
        self._children = Children()
        self._agent: Child | None = self._children.add(agent)
        self._agent_process = procs.look(agent)
        self._coordinator: Child | None = None
        self._watcher = lease.Watcher(RunFolder(context.setup.run_folder).leases)
        self._next_takeover, self._known_inbox = 0.0, 0
        self._poll_due = self._calm_since = time.monotonic()
        self._disowned_since: float | None = None
        self._was_terminated = self._has_handed_over = self.has_script_failed = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_term)
        for number in (TIME_IS_ENDING, *USER_SIGNALS):
            signal.signal(number, lambda number, _: self._signal_agent(number))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        python = self._setup.python  # None where we may not take over, and so need not watch the lease
        if python:
            threading.Thread(target=self._end_when_all_is_in_vain, daemon=True).start()
        while self._agent:
            if python and self._is_poll_due():
                self._plan_next_poll(self._watch_lease(python))
            self._wait(POLL_EVERY)
        if python and not self._was_terminated:
            self._stay_until_carried_on(python)

    def _stay_until_carried_on(self, python: str) -> None:
        """The agent has gone, and we may be the last process of the run that can start a coordinator."""
        self._poll_lease()  # so that only a beat from now on counts
        changes = self._watcher.changes
        while not (self._was_terminated or self._has_handed_over):
            state = self._watch_lease(python)
            is_host = self._coordinator and self._setup.in_job  # a coordinator of our own would die with our job
            is_carried_on = state is LeaseState.LIVE and self._is_owner_seen_alive(changes)
            if not is_host and (state is LeaseState.ENDED or is_carried_on):
                return
            self._wait(POLL_WHILE_LEAVING)

    def _is_poll_due(self) -> bool:
        """An owner on this host is watched without a call to the run folder."""
        content = self._watcher.content
        return time.monotonic() >= self._poll_due or (content is not None and procs.is_alive(content.owner) is False)

    def _plan_next_poll(self, state: LeaseState | None) -> None:
        now, content = time.monotonic(), self._watcher.content
        is_beating = state is LeaseState.LIVE and self._watcher.quiet_for < 2 * lease.BEAT_SECONDS
        if content and is_beating and self._disowned_since is None:
            self._poll_due = now + min(
                (now - self._calm_since) * SHARE_OF_THE_CALM, content.timeout / POLLS_TO_A_TIMEOUT
            )
        else:
            self._calm_since = now

    def _end_when_all_is_in_vain(self) -> None:
        """On a thread, since the agent and we may both hang on the folder. A suspended job's time is not counted."""
        while self._seconds_in_vain < self._setup.outage + BEYOND_THE_OUTAGE:
            time.sleep(1)
            self._seconds_in_vain += 1
        _kill_tasks(spared_run=None)
        containers.remove_all(self._context.scratch.path)
        self._context.scratch.remove()
        os._exit(1)

    def _is_owner_seen_alive(self, changes: int) -> bool:
        watcher = self._watcher
        if watcher.changes > changes or (watcher.content and procs.is_alive(watcher.content.owner)):
            return True
        return self._was_dismissed() and watcher.quiet_for < 2 * lease.BEAT_SECONDS

    def _is_vacated_by(self, child: Child) -> bool:
        self._poll_lease()
        content = self._watcher.content
        return bool(content and content.state is LeaseState.VACANT and content.owner["pid"] == child.pid)

    def _was_dismissed(self) -> bool:
        try:
            with open(self._folder.inbox(self._watcher.number), "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _INBOX_END_BYTES))
                return records.encode(messages.Quit().to_json()) in file.read()
        except OSError:
            return False

    def _on_term(self, _number: int, _frame: object) -> None:
        self._was_terminated = True
        self._signal_agent(signal.SIGTERM)

    def _signal_agent(self, number: int) -> None:
        if self._agent_process:
            ownership.send(self._agent_process, number)

    def _wait(self, seconds: float) -> None:
        signal.sigtimedwait([signal.SIGCHLD], seconds)
        for child, code, _ in self._children.reap():
            if child is self._coordinator:
                self._coordinator = None
                self._has_handed_over = self._is_vacated_by(child)
            elif child is self._agent:
                self._agent = None
                self._after_the_agent(code)
        if self._agent and (code_so_far := procs.exit_code_while_unreaped(self._agent.pid)) is not None:
            self._agent = None  # one of its threads hangs on a mount, for as long as that does
            self._after_the_agent(code_so_far)

    def _after_the_agent(self, code: int) -> None:
        self.has_script_failed = code == SCRIPT_FAILED
        if code in (0, SCRIPT_FAILED):
            return
        _clear_up(self._context)
        departure = Departure(Cause.NODE_LOST, "its agent crashed", Reason.CRASHED)
        if code < 0:
            name = signal_name(-code) or f"signal {-code}"
            departure = Departure(Cause.NODE_LOST, f"its agent was killed by {name}")
        if self._context.is_in_place():
            _say(self._folder, messages.Bye(departure))

    def _poll_lease(self) -> LeaseState | None:
        """None if the folder has failed or hung. Then the coordinator could not have been heard either."""
        with contextlib.suppress(OSError):
            state = self._watcher.look()
            # A folder that is not there looks like one whose run has ended, so that is ruled out afterwards.
            if self._context.is_gone():
                return LeaseState.ENDED
            if time.monotonic() - self._poll_due < SLOW_POLL and self._watcher.number:
                return state
        self._watcher.excuse()
        return None

    def _watch_lease(self, python: str) -> LeaseState | None:
        """End the agent of a run that has no more use for it, and take over a run that has no coordinator."""
        state = self._poll_lease()
        now = self._poll_due = time.monotonic()
        if state is None:
            self._disowned_since = None
            return None
        if self._agent or state is not LeaseState.VACANT:
            self._seconds_in_vain = 0
        if self._known_inbox < self._watcher.number:
            self._known_inbox = self._folder.latest_inbox()
        if self._known_inbox >= self._watcher.number or state is LeaseState.VACANT:
            self._disowned_since = None
        elif self._disowned_since is None:
            self._disowned_since = now
        is_disowned = now - (self._disowned_since or now) > DISOWNED_AFTER
        may_take_over = not (self._coordinator or self._was_terminated) and now >= self._next_takeover
        if self._agent and (state is LeaseState.ENDED or is_disowned):
            self._signal_agent(signal.SIGTERM)
        elif state is LeaseState.VACANT and may_take_over:
            self._next_takeover = now + TAKEOVER_EVERY
            argv = coordinator_command(python, self._setup.run_folder, self._watcher.number, self._folder.name)
            with contextlib.suppress(OSError):
                self._coordinator = self._children.spawn(argv, os.environ)
        return state
