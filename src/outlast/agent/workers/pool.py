"""Python processes that stay alive between attempts, so that what they have loaded is loaded once."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
from collections.abc import Hashable

from ...base.process import ownership, procs
from ...base.process.ownership import Child, Children, Exit
from ...base.process.procs import Process
from ...protocol.causes import Cause, Hint
from ...protocol.outcomes import Diagnosis
from ...protocol.provenance import Manifest
from ...protocol.worker import CallOrder, FilesRead, MapOrder, ReportReader, WorkerReply, order_bytes
from ..attempts.allocator import Allocator
from ..attempts.capture import TAIL_BYTES
from ..attempts.processes import ABANDON_AFTER, KILL_AFTER, PIPE_BYTES, READS_IN_A_ROW
from ..launch.launch import Launch
from ..launch.work import Work
from ..node import memory
from ..poller import Poller
from .attempt import WorkerAttempt
from .launcher import WorkerLauncher
from .reads import WorkerReads

_SPOILING = (Cause.NODE_FAULT, Cause.OOM)  # after which a worker is not used again


class Worker:
    """One process, and the pipes to it. It makes one attempt at a time, of those that have its `key`."""

    def __init__(self, name: str, key: Hashable, launcher: WorkerLauncher) -> None:
        self.name, self.key, self.launcher = name, key, launcher
        self.setup_manifests: list[Manifest] = []  # of what its `setup` named when it started
        self.reads = WorkerReads()
        self.marker = f"outlast-{os.urandom(8).hex()}"
        self.child: Child | None = None
        self.folder = ""
        self.attempt: WorkerAttempt | None = None  # that it is on
        self.last: WorkerAttempt | None = None  # its last reported attempt, whose memory and GPUs it keeps
        self.served = 0
        self.idle_since = self.checked_peak_mb = 0.0
        self.kill_at: float | None = None
        self.tree: list[Process] = []
        self.orders = self.pipe = -1
        self._reader = ReportReader(self.marker)
        self._unsent = self._stray = b""
        self._is_last_order = False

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

    def take(self, attempt: WorkerAttempt, order: CallOrder | MapOrder) -> None:
        self.attempt, self._unsent = attempt, order_bytes(order)
        self._is_last_order = bool(attempt.work.extras.gang or not attempt.spec.body.keeps_workers)
        if self._stray:
            attempt.capture.feed(self._stray, attempt.began)
            self._stray = b""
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
                    self._hear(part, now)
                if len(data) < PIPE_BYTES:
                    break
        return True

    def _hear(self, part: object, now: float) -> None:
        attempt = self.attempt
        if isinstance(part, FilesRead):
            self.reads.take(part)
        elif attempt is None:  # what it prints while idle goes into its next attempt's log
            if isinstance(part, bytes):
                self._stray = (self._stray + part)[-TAIL_BYTES:]
        elif isinstance(part, bytes):
            attempt.capture.feed(part, now)
        elif not isinstance(part, WorkerReply):  # a sign of progress
            attempt.capture.progress_at = now
        else:
            attempt.take_reply(part)
            if attempt.stopped_for or attempt.warned_for or self.orders < 0:
                self.dismiss()
            else:
                attempt.leave_its_worker(now)
                self.attempt, self.served = None, self.served + 1

    def kill(self) -> None:
        if self.child:
            self.child.signal_group(signal.SIGKILL)
        for process in self.tree:
            ownership.send(process, signal.SIGKILL)


class WarmWorkers:
    """An idle worker gives up its CPUs, and keeps its memory and GPUs until other work needs them.

    So the coordinator need not know of workers at all.
    """

    def __init__(
        self, allocator: Allocator, launcher: WorkerLauncher, poller: Poller, most_idle: int, longest_idle: float
    ) -> None:
        self._allocator, self.launcher, self._poller = allocator, launcher, poller
        self._most_idle, self._longest_idle = most_idle, longest_idle
        self._numbers = itertools.count(1)
        self._idle: list[Worker] = []  # the longest idle first
        self._retiring: list[Worker] = []
        self.living: dict[Child, Worker] = {}

    @property
    def is_stopping(self) -> bool:
        return bool(self._retiring)

    def claim(self, work: Work) -> Worker | None:
        """An idle one that can make this attempt now, or else one that is yet to start, if there is room for it."""
        if not self._allocator.has_cpus(work.size.cpus):
            return None
        key = self.launcher.key(work)
        for worker in reversed(self._idle):
            if worker.key == key and worker.last and self._allocator.sick.isdisjoint(worker.last.gpus):
                self._idle.remove(worker)
                self._allocator.add_cpus(-work.size.cpus)
                return worker
        if not self._allocator.fits(work.size):
            return None
        return Worker(f"worker{next(self._numbers)}", key, self.launcher)

    def watch(self, worker: Worker) -> None:
        """Once an attempt has tried to start it."""
        if worker.child is None:
            self._close(worker)
        elif not worker.served:
            self.living[worker.child] = worker
            self._poller.watch(worker.pipe, lambda now: self._read(worker, now))

    def keep(self, attempt: WorkerAttempt, verdict: Diagnosis | None, now: float) -> bool:
        """Whether the worker of an attempt that is being reported lives on, with what that attempt had."""
        worker, reply = attempt.worker, attempt.reply
        if attempt.processes.is_abandoned or worker.child not in self.living:
            return False
        worker.last, worker.idle_since = attempt, now
        self._allocator.add_cpus(attempt.work.size.cpus)
        self._idle.append(worker)
        is_in_doubt = verdict and (verdict.cause in _SPOILING or verdict.hint is Hint.EITHER)
        if (
            is_in_doubt
            or not worker.served
            or worker.pipe < 0
            or (reply and (reply.must_retire or _has_leaked(worker, reply)))
        ):
            self._retire(worker, now)
        elif len(self._idle) > self._most_idle:
            self._retire(self._idle[0], now)
        return True

    def make_room(self, work: Work, now: float) -> None:
        """For one that does not fit. Its turn comes when the worker is gone, and a GPU's memory is free again."""
        if self._idle and not self._retiring and self._allocator.has_cpus(work.size.cpus):
            lacks_gpus = not self._allocator.has_gpus(work.size)
            for worker in self._idle:
                if worker.last and (worker.last.gpus or not lacks_gpus):
                    self._retire(worker, now)
                    return

    def retire_all(self, now: float) -> None:
        for worker in list(self._idle):
            self._retire(worker, now)

    def exited(self, ended: Exit, now: float) -> WorkerAttempt | None:
        """Returns the attempt that it was on."""
        worker = self.living.pop(ended.child)
        worker.dismiss()
        attempt = worker.attempt
        is_open = worker.pipe >= 0 and worker.read(now)
        if attempt and is_open:  # what it has left running may still print
            attempt.processes.pipe = os.dup(worker.pipe)
        self._close(worker)
        if attempt is None:
            worker.kill()
        if worker.last and worker in (*self._idle, *self._retiring):
            self._let_go(worker, worker.last)
            self._allocator.put_back(worker.last.work.size, worker.last.slot)
        return attempt

    def tick(self, now: float) -> bool:
        """Whether one that cannot be killed has just been written off."""
        for worker in self.living.values():
            worker.send()
        for worker in [worker for worker in self._idle if now - worker.idle_since > self._longest_idle]:
            self._retire(worker, now)
        for worker in self._retiring:
            if worker.kill_at and now > worker.kill_at:
                worker.kill()
            if worker.kill_at and now > worker.kill_at + ABANDON_AFTER and (last := worker.last):
                self._let_go(worker, last)
                last.processes.tree = worker.tree
                self._allocator.abandoned.append(last)
                return True
        return False

    def leaders(self) -> dict[str, list[Child]]:
        return {worker.name: [child] for child, worker in self.living.items()}

    def review_memory(self, trees: dict[str, list[Process]], spare_mb: float, now: float) -> None:
        """Idle workers go before any attempt does, when the node fills."""
        for worker in self.living.values():
            worker.tree = trees.get(worker.name, [])
        for worker in reversed(self._idle.copy()):
            spare_mb -= memory.measure(worker.tree).held
            if spare_mb < 0:
                self._retire(worker, now)
                worker.kill()

    def _read(self, worker: Worker, now: float) -> None:
        if not worker.read(now):
            self._close(worker)
        elif worker.attempt and (search := worker.attempt.capture.search) and search.is_far_behind():
            self._poller.pause(worker.pipe, search.is_far_behind)

    def _retire(self, worker: Worker, now: float) -> None:
        self._idle.remove(worker)
        self._retiring.append(worker)
        worker.kill_at = now + KILL_AFTER
        worker.dismiss()

    def _let_go(self, worker: Worker, last: WorkerAttempt) -> None:
        """Have it hold its CPUs again, so that its last attempt's whole size can be put back or written off."""
        (self._idle if worker in self._idle else self._retiring).remove(worker)
        self._allocator.add_cpus(-last.work.size.cpus)

    def _close(self, worker: Worker) -> None:
        worker.dismiss()
        if worker.pipe >= 0:
            self._poller.close(worker.pipe)
            worker.pipe = -1


def _has_leaked(worker: Worker, reply: WorkerReply) -> bool:
    """Memory is only sampled, so a quick call could leave it to the next to be ended for that."""
    limit = worker.last and worker.last.work.size.mem
    if not (limit and worker.child and reply.peak_mb > max(limit, worker.checked_peak_mb)):
        return False
    worker.checked_peak_mb = reply.peak_mb
    if (leader := procs.look(worker.child.pid)) is None:
        return False
    tree = procs.subtree(leader, procs.children_by_parent(procs.all_pids()))
    return memory.held_once_mb(tree) > limit
