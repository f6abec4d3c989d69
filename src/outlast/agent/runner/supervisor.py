"""The attempts on this node, from their queue to their report."""

from __future__ import annotations

import dataclasses
import math
import os
import resource
import select
import signal
import time
from collections import deque
from collections.abc import Callable

from ...base.io.retry import NFS_DELAY, RETRY_EVERY, may_pass
from ...base.process import ownership, procs
from ...base.process.ownership import Child, Children
from ...base.text import printable, some_of
from ...protocol import messages
from ...protocol.body import Map
from ...protocol.causes import Cause, Hint, Reason
from ...protocol.outcomes import Diagnosis
from ...protocol.programs import CANCELS_ITS_TASK
from ..attempts import trees
from ..attempts.allocator import Allocator
from ..attempts.attempt import LINGER, Attempt
from ..attempts.capture import Logs
from ..attempts.trees import Trees
from ..helpers import Helpers
from ..launch.environment import Environment
from ..launch.work import Work
from ..mailbox import Mailbox
from ..node.gpus import GpuReading
from ..node.memory import OomCounter
from ..node.share import Share
from ..schedulers.job import Job
from ..schedulers.registry import STEP_COMMANDS
from ..workers.attempt import WorkerAttempt
from ..workers.pool import WarmWorkers, Worker
from . import diagnosis, outcome, shard_checks
from .limits import Limits
from .progress import ProgressReport
from .source_reader import SourceReader

QUEUE_PATIENCE = 4.0  # without a start, after which queued tasks go back, for another node to take
SHORT = 0.5  # an attempt shorter than this gets no log file and no look at its process tree
WRITER_PATIENCE, WRITER_POLL_EVERY = 600.0, 0.2
PIPE_DELAY = 0.01  # before an attempt's output is watched
SCAN_QUICKEST, SCAN_SLOWEST, SCAN_SHARE = 0.2, 5.0, 0.005  # seconds between scans, and their share of a core
_OWN_GROWTH_KB = 2048  # by which the agent may grow between taking work and starting it
AFTER_TROUBLE = 10.0  # an attempt that fails so soon after the run folder has may have failed of that


class Supervisor:
    """Starts attempts in order as they fit. It reports one only when all of its processes have been ended."""

    def __init__(
        self,
        job: Job,
        share: Share,
        allocator: Allocator,
        children: Children,
        environment: Environment,
        logs: Logs,
        mailbox: Mailbox,
        helpers: Helpers,
        poller: select.poll,
        workers: WarmWorkers,
        on_failure: Callable[[Diagnosis], None],
        wake: Callable[[], None],
    ) -> None:
        setup, self._result_delay = job.setup, job.result_delay
        self._owns_cgroup = setup.in_job and not setup.in_allocation
        self._outage = setup.outage  # for which an attempt's outputs are waited for, if their filesystem fails
        self._allocator, self._backlog = allocator, logs.backlog
        self._children = children
        self._environment, self._logs, self._mailbox = environment, logs, mailbox
        self._helpers, self._poller, self._on_failure = helpers, poller, on_failure
        self._limits = Limits(logs.folder, helpers, share.mem)
        self._trees = Trees(environment.mark, job)
        self._workers, self._sources = workers, SourceReader(environment, wake)
        self._oom = OomCounter()
        self._oom_kills = self._oom.read()
        self._own_peak_kb = 0  # a child's peak memory tells nothing unless it is above this
        self._by_child: dict[Child, Attempt] = {}
        self._by_pipe: dict[int, Attempt] = {}
        self._ending: list[Attempt] = []  # ended, and not yet reported
        self._progress = ProgressReport(mailbox)
        self._next_scan = 0.0
        self.progress_at = 0.0  # when an attempt last started or was reported, or the empty queue got work
        self.queue: deque[Work] = deque()
        self.attempts: dict[int, Attempt] = {}
        self.hold_results_until = 0.0  # while a TERM may be on its way that would explain them
        self.waits_for_folder_until = math.inf  # until the agent has to go

    @property
    def is_stopping(self) -> bool:
        return (
            bool(self._ending)
            or self._workers.is_stopping
            or any(attempt.kill_at for attempt in self.attempts.values())
        )

    @property
    def runs_a_batch_script(self) -> bool:
        return any(attempt.spec.body.has_own_job for attempt in self.attempts.values())

    def accept(self, works: list[Work], now: float) -> None:
        if not self.queue:
            self.progress_at = now
        self.queue += works
        self._own_peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + _OWN_GROWTH_KB

    def give_back(self, tasks: list[int] | None = None) -> None:
        """Return queued tasks to the coordinator: these, or by default all."""
        chosen = None if tasks is None else set(tasks)
        returned = [work.task for work in self.queue if chosen is None or work.task in chosen]
        if returned:
            self.queue = deque(work for work in self.queue if chosen is not None and work.task not in chosen)
            self._mailbox.send(messages.GaveBack(returned))

    def start_what_fits(self, now: float, may_start: bool) -> None:
        """In order, so that a large task is never overtaken. Also reports the successes since the last call."""
        starting = []
        while may_start and self.queue:
            work = self.queue[0]
            worker = self._workers.claim(work) if work.stage.has_workers else None
            if not (worker or self._allocator.fits(work.size)):
                self._workers.make_room(work, now)
                break
            starting.append(self._take(self.queue.popleft(), now, worker))
        ready = [attempt for attempt in starting if self._sources.begin(attempt)] + self._sources.collect()
        # Written before they start, so that an attempt that kills us is still counted. One on a warm worker is
        # counted at its next try, which is on a new one.
        self._progress.started += starting
        for attempt in ready:
            self._progress.announce(attempt)
        may_wait = bool(self.queue and self.queue[0].call) and may_start and all(each.is_warm for each in starting)
        if not (self._progress.send(now, may_wait) or ready):
            return
        self.progress_at = now
        for attempt in ready:
            if not attempt.only_holds_the_node:
                attempt.start(self._children, self._environment, self._logs, now)
            if isinstance(attempt, WorkerAttempt):
                self._workers.watch(attempt.worker)
            else:
                self._by_child.update(dict.fromkeys(attempt.leaders, attempt))
        if not self.queue:
            self._mailbox.expect_reply(now)

    def send_progress(self, now: float) -> None:
        """Report the successes that have gathered, without starting anything."""
        self.start_what_fits(now, may_start=False)

    def start_out_of_turn(self, task: int, now: float) -> None:
        """For a rank that only holds its node, and so starts no process."""
        for work in [work for work in self.queue if work.task == task]:
            self.queue.remove(work)
            self._take(work, now)

    def _take(self, work: Work, now: float, worker: Worker | None = None) -> Attempt:
        earlier = worker.last if worker else None
        gpus = earlier.gpus if earlier else self._allocator.take(work.size)
        attempt = WorkerAttempt(work, gpus, self._logs, now, worker) if worker else Attempt(work, gpus, self._logs, now)
        attempt.port = earlier.port if earlier else self._allocator.ports.take(now)
        attempt.oom_kills_before = self._oom_kills
        self.attempts[work.task] = attempt
        return attempt

    def reap(self, now: float) -> None:
        for ended in self._children.reap():
            attempt: Attempt | None
            if ended.child in self._workers.living:
                attempt = self._workers.exited(ended, now)
            else:
                attempt = self._by_child.pop(ended.child, None)
            if attempt:
                if ended.code and len(attempt.leaders) > 1:
                    self.scan(now)
                attempt.exited(ended, self._own_peak_kb, now)
                if not (attempt.living or attempt.is_abandoned):
                    self._ending.append(attempt)
            elif ended.child in self._helpers.running:
                self._helpers.exited(ended.child, ended.code)

    def read_pipe(self, fd: int, now: float) -> None:
        if worker := self._workers.by_pipe.get(fd):
            served = worker.attempt
            self._workers.read(worker, now)
            if served and not worker.attempt:
                self._ending.append(served)
        elif (attempt := self._by_pipe.get(fd)) and not attempt.read(now):
            self._close_pipe(attempt)

    def watch_pipes(self, now: float) -> None:
        """Not done at the start, since a task that ends before this is read in one go, with one wake-up."""
        for attempt in self.attempts.values():
            if not attempt.is_polled and attempt.pipe >= 0 and now - attempt.began > PIPE_DELAY:
                attempt.is_polled = True
                self._by_pipe[attempt.pipe] = attempt
                self._poller.register(attempt.pipe, select.POLLIN)

    def _close_pipe(self, attempt: Attempt) -> None:
        if attempt.is_polled:
            self._poller.unregister(attempt.pipe)
            del self._by_pipe[attempt.pipe]
        os.close(attempt.pipe)
        attempt.pipe = -1

    def scan(self, now: float) -> None:
        """Find each attempt's processes afresh, kill those that are nobody's, and enforce the limits on memory."""
        leaders = {attempt.owner: attempt.leaders for attempt in self.attempts.values()}
        before = time.process_time()
        found = self._trees.scan({**leaders, **self._workers.leaders(), "helper": list(self._helpers.running)})
        for attempt in self.attempts.values():
            attempt.tree = found.get(attempt.owner, [])
            if self._result_delay and any(process.name in STEP_COMMANDS for process in attempt.tree):
                attempt.has_had_steps = True
            if any(process.name == CANCELS_ITS_TASK for process in attempt.tree):
                # Even if it has exited 0.
                attempt.disqualified = Diagnosis(Cause.ERROR, "it ran `scancel` on its own job")
                attempt.stop(attempt.disqualified, now)
        running = [attempt for attempt in self.attempts.values() if attempt.ended_at is None]
        spare_mb = self._limits.enforce_memory(running, now)
        self._workers.review_memory(found, spare_mb, now)
        self._next_scan = now + min(max(SCAN_QUICKEST, (time.process_time() - before) / SCAN_SHARE), SCAN_SLOWEST)

    def tick(self, now: float) -> None:
        due = [attempt for attempt in self.attempts.values() if self._limits.is_due(attempt, now)]
        if due or now >= self._next_scan:
            self.scan(now)
        for attempt in due:
            self._limits.enforce(attempt, now)
        for attempt in self.attempts.values():
            if now - attempt.began > SHORT:
                attempt.capture.spill()
            if isinstance(attempt, WorkerAttempt) and attempt.has_started and attempt.ended_at is None:
                self._progress.announce(attempt)
            if attempt.reporter and attempt.reporter.is_behind and attempt.ended_at is None:
                attempt.read_metrics()
            if attempt.ended_at is not None and attempt not in self._ending:  # it never had a process, or was abandoned
                self._ending.append(attempt)
        if self.queue and now - self.progress_at > QUEUE_PATIENCE and not self._allocator.fits(self.queue[0].size):
            self.give_back()
        if self._workers.tick(now) or (self._allocator.abandoned and self._allocator.recover()):
            self._mailbox.send(self._allocator.written_off())

    def heartbeat(self, now: float) -> messages.Heartbeat:
        beat = messages.Heartbeat(self._environment.node)
        for attempt in (each for each in self.attempts.values() if each.rank == 0 and each.ended_at is None):
            attempt.read_metrics()
            work, reporter = attempt.work, attempt.reporter
            if reporter and work.extras.shard and (rows := reporter.reader.total.get("rows")):
                beat.rows.append(messages.TaskRows(work.task, work.number, rows))
            if reporter and (news := reporter.news(now - attempt.began)):
                beat.metrics.append(messages.LiveMetrics(work.task, work.number, news))
        return beat

    def repeat_metrics(self) -> None:
        """For a new coordinator."""
        for attempt in self.attempts.values():
            if attempt.reporter:
                attempt.reporter.repeat()

    def sample_gpus(self, readings: dict[str, GpuReading]) -> None:
        for attempt in self.attempts.values():
            attempt.sample_gpus(readings)

    def signal_batch_scripts(self, number: int) -> None:
        """Each is the child of its runner."""
        children = procs.children_by_parent(procs.all_pids())
        for runner in (
            leader for each in self.attempts.values() if each.spec.body.has_own_job for leader in each.leaders
        ):
            for script in children.get(runner.pid, ()):
                ownership.send(script, number)

    def make_up_for_pause(self, seconds: float) -> None:
        """Time for which the whole node stood still, as when Slurm suspends a job, is not the tasks'."""
        for attempt in self.attempts.values():
            attempt.began += seconds
            attempt.capture.progress_at += seconds
            attempt.capture.output_at += seconds
            if attempt.kill_at is not None:
                attempt.kill_at += seconds
            if attempt.ended_at is not None:
                attempt.ended_at += seconds

    def finish_ended(self, now: float) -> None:
        if self._ending and now >= self.hold_results_until:
            self._ending = [attempt for attempt in self._ending if not self._finish(attempt, now)]

    def _finish(self, attempt: Attempt, now: float) -> bool:
        """Report an attempt whose own processes have ended. False while there is still something to wait for."""
        assert attempt.ended_at is not None
        wall = attempt.ended_at - attempt.began
        if attempt.pipe >= 0 and not attempt.read(now):
            self._close_pipe(attempt)
        if self._is_too_early(attempt, attempt.ended_at, now):
            return False
        self._kill_remains(attempt, wall, now)
        if self._is_being_read(attempt, attempt.ended_at, now):
            return False
        had_the_job_to_itself = self._owns_cgroup and len(self.attempts) == 1
        verdict = attempt.refined(outcome.judge(attempt, self._oom_kills, had_the_job_to_itself))
        attempt.findings = attempt.findings or outcome.measure(attempt, now)
        if verdict is None:
            try:
                if shard_checks.await_output_check(attempt, self._helpers):
                    return False
                verdict = attempt.output_fault or outcome.collect_outputs(attempt, self._backlog)
            except OSError as error:
                if may_pass(error) and now < self._gives_up_at(attempt.ended_at):
                    attempt.collect_again_at = now + RETRY_EVERY
                    return False
                cause = Cause.TRANSIENT if may_pass(error) else Cause.BAD_OUTPUT
                verdict = Diagnosis(cause, f"its output could not be kept: {error}")
            if verdict and attempt.work.size.nodes > 1 and now < attempt.ended_at + NFS_DELAY:
                attempt.collect_again_at = now + RETRY_EVERY  # another node's file may still be hidden from this one
                return False
        self._report(attempt, verdict and self._explained(attempt, verdict), wall, now)
        return True

    def _is_being_read(self, attempt: Attempt, ended_at: float, now: float) -> bool:
        """Whether its sources are still being looked at again, or it has more metrics to read."""
        if self._sources.awaits_recheck(attempt) and now < self._gives_up_at(ended_at):
            return True
        return attempt.findings is None and attempt.read_metrics(is_whole=True)

    def _gives_up_at(self, ended_at: float) -> float:
        """On a filesystem that fails, and holds up an attempt's report."""
        return min(self.waits_for_folder_until, ended_at + self._outage)

    def _is_too_early(self, attempt: Attempt, ended_at: float, now: float) -> bool:
        if attempt.awaits_a_check or now < attempt.collect_again_at or self._may_linger(attempt, ended_at, now):
            return True
        return now < ended_at + self._result_delay and attempt.verdict is None and attempt.may_have_steps

    def _explained(self, attempt: Attempt, verdict: Diagnosis) -> Diagnosis:
        """With what is known beyond the attempt's own end."""
        if verdict.whole_allocation and isinstance(attempt, WorkerAttempt) and attempt.has_advanced:
            return dataclasses.replace(verdict, whole_allocation=False)  # the next goes on from there
        if attempt.is_abandoned:
            pids = some_of([f"{process.pid} ({printable(process.name)})" for process in attempt.tree]) or "it"
            return dataclasses.replace(verdict, why=f"{verdict.why}; {pids} could not be killed, and was abandoned")
        if verdict.resume and attempt.warned and attempt.warned.reason is Reason.ALLOCATION_ENDED:
            return outcome.with_what_it_saved(attempt, verdict)
        if self._has_failed_with_the_folder(attempt, verdict):
            why = f"{verdict.why}, while the run folder's filesystem was failing"
            return dataclasses.replace(verdict, cause=Cause.TRANSIENT, why=why, hint=None)
        return verdict

    def _has_failed_with_the_folder(self, attempt: Attempt, verdict: Diagnosis) -> bool:
        """Whether what looks like the task's own error came while the run folder was failing."""
        if verdict.cause not in (Cause.ERROR, Cause.BAD_OUTPUT) or attempt.verdict or verdict.hint is Hint.FINAL:
            return False
        self._mailbox.send(messages.Heartbeat(self._environment.node))  # which shows whether writes fail just now
        has_failed = self._backlog.failed_at > max(attempt.began, (attempt.ended_at or 0) - AFTER_TROUBLE)
        return has_failed or diagnosis.blames_folder(attempt.capture.tail, self._logs.folder.path)

    def _may_linger(self, attempt: Attempt, ended_at: float, now: float) -> bool:
        """Whether what the script left running still has time to end by itself."""
        if attempt.kill_at is not None:
            return bool(attempt.tree) and not attempt.is_abandoned
        if attempt.pipe >= 0 and now < ended_at + LINGER:
            return True
        return attempt.code == 0 and self._is_still_writing(attempt, ended_at, now)

    def _is_still_writing(self, attempt: Attempt, ended_at: float, now: float) -> bool:
        """Whether something that outlived the script, such as `> >(xz > out)`, has one of its outputs open."""
        if not (attempt.output or attempt.spec.outputs) or not (attempt.pipe >= 0 or attempt.has_survivors()):
            return False
        if now < attempt.writers_poll_at:
            return True
        self.scan(now)
        if not trees.has_open(attempt.tree, outcome.output_paths(attempt)):
            return False
        if now > ended_at + WRITER_PATIENCE:
            attempt.verdict = Diagnosis(Cause.BAD_OUTPUT, "a process that it left running never closed its output")
            return False
        attempt.writers_poll_at = now + WRITER_POLL_EVERY
        return True

    def _kill_remains(self, attempt: Attempt, wall: float, now: float) -> None:
        """A short success gets no look at the process table: the next scan finds whatever it left."""
        is_plain = attempt.code == 0 and wall < SHORT and attempt.pipe < 0 and attempt.kill_at is None
        if attempt.pipe >= 0 and attempt.kill_at is None:
            notice = b"outlast: killed what the script left running; end it with `wait` to let that finish\n"
            attempt.capture.feed(notice, now)
            self._close_pipe(attempt)
        if not is_plain:
            self.scan(now)
        attempt.signal(signal.SIGKILL)
        attempt.capture.flush(now)
        if not is_plain or b"Killed" in attempt.capture.tail:
            self._oom_kills = self._oom.read()

    def _report(self, attempt: Attempt, verdict: Diagnosis | None, wall: float, now: float) -> None:
        work = attempt.work
        if attempt.pipe >= 0:
            self._close_pipe(attempt)
        self._sources.forget(attempt)
        outcome.add_provenance(attempt, verdict, self._progress.ids_of(attempt.manifests))
        outcome.clean_up(attempt)
        log, findings = attempt.capture.close(), attempt.findings
        del self.attempts[work.task]
        if isinstance(attempt, WorkerAttempt) and isinstance(attempt.spec.body, Map) and verdict is None:
            attempt.forget_saved_rows()
        if attempt.is_abandoned:
            self._allocator.abandoned.append(attempt)
            self._mailbox.send(self._allocator.written_off())
        elif not (isinstance(attempt, WorkerAttempt) and self._workers.keep(attempt, verdict, now)):
            self._allocator.put_back(attempt)
        if verdict is None and work.extras.gang is None:
            self._progress.successes.append(outcome.success(attempt, wall, log, findings))
            return
        self.send_progress(now)
        result = outcome.report(attempt, verdict, wall, log, findings)
        self._mailbox.send(messages.AttemptEnded(work.task, work.number, result))
        self._mailbox.expect_reply(now)
        if verdict:
            self._on_failure(verdict)
