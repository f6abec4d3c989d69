"""A Python process that stays alive between attempts, so that what it has loaded is loaded once."""

from __future__ import annotations

import contextlib
import os
import signal

from ...base.process import ownership, procs
from ...base.process.ownership import Child, Children
from ...base.process.procs import Process
from ...protocol.causes import Cause
from ...protocol.outcomes import Diagnosis
from ...protocol.provenance import Manifest
from ...protocol.worker import (
    Advanced,
    CallOrder,
    FilesRead,
    MapOrder,
    Report,
    ReportReader,
    RowsRunOut,
    WorkerReply,
    order_bytes,
)
from ..attempts.capture import TAIL_BYTES
from ..attempts.processes import PIPE_BYTES, READS_IN_A_ROW
from ..launch.launch import Launch
from ..node import memory
from .attempt import WorkerAttempt
from .launcher import WorkerLauncher
from .reads import WorkerReads


class Worker:
    """One process, and the pipes to it. It is on one attempt at a time, unless it says that it can take another."""

    def __init__(self, name: str, launcher: WorkerLauncher) -> None:
        self.name, self.launcher = name, launcher
        self.setup_manifests: list[Manifest] = []  # of what its `setup` named when it started
        self.reads = WorkerReads()
        self.marker = f"outlast-{os.urandom(8).hex()}"
        self.child: Child | None = None
        self.folder = ""
        self.attempts: dict[str, WorkerAttempt] = {}  # that it is on, by name
        self.served = 0
        self._checked_peak_mb = 0.0
        self.tree: list[Process] = []
        self.orders = self.pipe = -1
        self._reader = ReportReader(self.marker)
        self._unsent = self._stray = b""
        self._is_last_order = False

    @property
    def is_warm_and_quiet(self) -> bool:
        """Whether it has served before, is on no attempt, and has said nothing that the next one's record must show."""
        return self.served > 0 and self.orders >= 0 and not (self.attempts or self._stray or self.reads.is_incomplete)

    def manifests(self, project: str, own_variables: set[str]) -> list[Manifest]:
        """Of its `setup`, and of all that it has read."""
        return [*self.setup_manifests, *self.reads.manifests(project, own_variables)]

    def start(self, children: Children, launch: Launch) -> None:
        ((argv, env, _),), self.folder = launch.starts, launch.folder
        with contextlib.ExitStack() as theirs:
            their_input, self.orders = os.pipe2(os.O_CLOEXEC)
            theirs.callback(os.close, their_input)
            self.pipe, their_output = os.pipe2(os.O_CLOEXEC)
            theirs.callback(os.close, their_output)
            os.set_blocking(self.orders, False)
            os.set_blocking(self.pipe, False)
            self.child = children.spawn(argv, env, their_output, their_input)

    def take(self, attempt: WorkerAttempt) -> None:
        self.attempts[attempt.name] = attempt
        self._is_last_order = bool(attempt.work.extras.gang or not attempt.spec.body.keeps_workers)
        if self._stray:
            attempt.capture.feed(self._stray, attempt.began)
            self._stray = b""

    def give(self, order: CallOrder | MapOrder) -> None:
        self._unsent += order_bytes(order)
        self.send()

    def send(self) -> None:
        """As much of its order as the pipe takes."""
        if self._unsent:
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                self._unsent = self._unsent[os.write(self.orders, self._unsent) :]
            if self._is_last_order and not self._unsent:
                self.dismiss()

    def dismiss(self) -> None:
        """It ends by itself once it has no more orders."""
        if self.orders >= 0:
            os.close(self.orders)
            self.orders, self._unsent = -1, b""

    def read(self, now: float) -> bool:
        """Take what output there is, up to a fair share. False once every writer has closed the pipe."""
        with contextlib.suppress(BlockingIOError):
            for _ in range(READS_IN_A_ROW):
                if not (data := os.read(self.pipe, PIPE_BYTES)):
                    return False
                for part in self._reader.feed(data):
                    self.hear(part, now)
                if len(data) < PIPE_BYTES:
                    break
        return True

    def read_once(self) -> list[bytes | Report] | None:
        """From a pipe that is ready, for a caller who has no attempt. None once every writer has closed it."""
        data = os.read(self.pipe, PIPE_BYTES)
        return list(self._reader.feed(data)) if data else None

    def hear(self, part: bytes | Report, now: float) -> None:
        if isinstance(part, FilesRead):
            self.reads.take(part)
        elif isinstance(part, bytes):
            for attempt in self.attempts.values():  # there is no telling which of them it is about
                attempt.capture.feed(part, now)
            if not self.attempts:  # what it prints while idle goes into its next attempt's log
                self._stray = (self._stray + part)[-TAIL_BYTES:]
        elif named := self.attempts.get(part.attempt or next(iter(self.attempts), "")):
            self._take_report(named, part, now)

    def _take_report(self, attempt: WorkerAttempt, report: Advanced | RowsRunOut | WorkerReply, now: float) -> None:
        if isinstance(report, Advanced):
            attempt.capture.progress_at = now
            if attempt.service:
                attempt.service.take_sign_of_life(now)
        elif isinstance(report, RowsRunOut):
            attempt.is_running_out = True
        else:
            attempt.take_reply(report)
            if attempt.stopped_for or attempt.warned_for or self.orders < 0:
                self.dismiss()
            else:
                attempt.leave_its_worker(now)
                del self.attempts[attempt.name]
                self.served += 1

    def kill(self) -> None:
        if self.child:
            self.child.signal_group(signal.SIGKILL)
        for process in self.tree:
            ownership.send(process, signal.SIGKILL)

    def stop_all_if_one_is(self, now: float) -> None:
        """Stopping an attempt ends its worker, which is no fault of the others that it is on."""
        if stopped := next((each for each in self.attempts.values() if each.stopped_for), None):
            verdict = Diagnosis(
                Cause.PREEMPTED, f"it shared its worker with {stopped.work.id}, which was stopped", resume=True
            )
            for attempt in self.attempts.values():
                attempt.stop(verdict, now)

    def has_leaked(self, reply: WorkerReply, limit: int | None) -> bool:
        """Memory is only sampled, so a quick call could leave it to the next to be ended for that."""
        if not (limit and self.child and reply.peak_mb > max(limit, self._checked_peak_mb)):
            return False
        self._checked_peak_mb = reply.peak_mb
        if (leader := procs.look(self.child.pid)) is None:
            return False
        return memory.held_once_mb(procs.subtree(leader, procs.children_by_parent(procs.all_pids()))) > limit
