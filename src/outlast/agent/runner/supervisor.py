"""The attempts on this node, from their queue to their report."""

from __future__ import annotations

import contextlib
import resource
from collections import deque
from collections.abc import Callable

from ...base.process.ownership import Child, Exit
from ...protocol import messages
from ...protocol.body import Map
from ...protocol.outcomes import Diagnosis
from ..attempts.attempt import Attempt, Moment, State
from ..attempts.batch import BatchAttempt
from ..launch.work import Work
from ..workers.attempt import WorkerAttempt
from ..workers.pool import WarmSlot
from . import findings, outcome, service_checks
from .finishing import SHORT, Ending, Finisher
from .limits import Limits
from .parts import AgentParts
from .process_monitor import ProcessMonitor
from .progress import ProgressReport
from .short_calls import ShortCall, ShortCalls
from .short_tasks import ShortTask, ShortTasks
from .starting import Starter

QUEUE_PATIENCE = 4.0  # without a start, after which queued tasks go back, for another node to take
PIPE_DELAY = 0.01  # before an attempt's output is watched
PROBE_AFTER = 1.0  # for which a job may be blocked before the run folder is suspected of that
_NEEDS_ITS_SERVICE = (State.PREPARING, State.AWAITING_SERVICE, State.RUNNING)
_OWN_GROWTH_KB = 2048  # by which the agent may grow between taking work and starting it


class Supervisor:
    """Starts attempts in order as they fit, and reports each one's end exactly once."""

    def __init__(self, parts: AgentParts, on_failure: Callable[[Diagnosis], None]) -> None:
        self._parts, self._on_failure = parts, on_failure
        self._allocator, self._warm_slots, self._mailbox = parts.allocator, parts.warm_slots, parts.mailbox
        self.queue: deque[Work] = deque()
        self.attempts: dict[int, Attempt] = {}
        self._progress, self._limits = ProgressReport(parts.mailbox, parts.logs), Limits(parts)
        self.monitor = ProcessMonitor(parts, self.attempts)
        self._short_tasks, self._short_calls = ShortTasks(parts, self._progress), ShortCalls(parts, self._progress)
        self._starter = Starter(parts)
        self.finisher = Finisher(parts, self.attempts, self.monitor, self._limits)
        self._by_child: dict[Child, Attempt] = {}
        self._unwatched: list[Attempt] = []  # their pipes are
        self._own_peak_kb = 0  # a child's peak memory tells nothing unless it is above this
        self._holds_results_until = 0.0
        self.is_time_ending = False  # the scheduler has said so, for a batch script's --signal
        self.user_signals: list[int] = []  # that the job has been sent, for its batch script
        self.progress_at = 0.0  # when an attempt last started or was reported, or the empty queue got work

    @property
    def is_stopping(self) -> bool:
        is_killing = any(attempt.processes.kill_at for attempt in self.attempts.values())
        return bool(self.finisher.endings) or self._warm_slots.is_stopping or is_killing

    @property
    def runs_a_batch_script(self) -> bool:
        return any(attempt.spec.body.has_own_job for attempt in self.attempts.values())

    def accept(self, works: list[Work], now: float) -> None:
        if not self.queue:
            self.progress_at = now
        self.queue += works

    def give_back(self, tasks: list[int] | None = None) -> None:
        """Return queued tasks to the coordinator: these, or by default all."""
        chosen = None if tasks is None else set(tasks)
        returned = [work.task for work in self.queue if chosen is None or work.task in chosen]
        if returned:
            self.queue = deque(work for work in self.queue if chosen is not None and work.task not in chosen)
            self._mailbox.send(messages.GaveBack(returned))

    def hold_results(self, until: float) -> None:
        """While a TERM may be on its way that would explain them. A signal's handler may call it."""
        self._holds_results_until = until
        self.take_the_long_way(until)

    def take_the_long_way(self, until: float) -> None:
        """Every task gets an attempt, and so is judged. A signal's handler may call it."""
        self._short_tasks.paused_until = self._short_calls.paused_until = max(self._short_tasks.paused_until, until)

    def start_what_fits(self, now: float, may_start: bool, next_tick: float) -> None:
        """In order, so that a large task is never overtaken. Also reports the successes since the last call."""
        taken = self._take_what_fits(now) if may_start else []
        ready = self._starter.take_prepared(now)
        for attempt, _ in ready:
            self._progress.announce(attempt)
        # Written before they start, so that an attempt that kills us is still counted. One on a warm worker is
        # counted at its next try, which is on a new one.
        may_wait = bool(self.queue and self.queue[0].call) and may_start and all(each.is_warm for each in taken)
        if self._progress.send(now, may_wait) or ready:
            self.progress_at = now
            if not self.queue:
                self._mailbox.expect_reply(now)
        for attempt, prepared in ready:
            self._starter.start(attempt, prepared, now)
            self._follow(attempt)
            if prepared.template and prepared.sources:
                self._short_tasks.learn(attempt.work, prepared.template, prepared.sources, now)
        for task in self._warm_slots.take_wishes_for_more() if may_start and not self.queue else ():
            self._mailbox.send(messages.WantsMore(task))
            self._mailbox.expect_reply(now)
        if self._short_calls.running:
            self._run_short_calls(now, next_tick)
        elif may_start and self.queue and self._is_short_and_fits(self.queue[0], now):
            self._run_short_tasks(now)

    def send_progress(self, now: float) -> None:
        """Report the successes that have gathered."""
        if self._progress.send(now):
            self.progress_at = now

    def start_out_of_turn(self, task: int, now: float) -> None:
        """For a rank that only holds its node, and so starts no process."""
        for work in [work for work in self.queue if work.task == task]:
            self.queue.remove(work)
            self._take(work, now)

    def reap(self, now: float) -> None:
        for ended in self._parts.children.reap():
            self._exited(ended, now)

    def watch_pipes(self, now: float) -> None:
        """Not done at the start, since a task that ends before this is read in one go, with one wake-up."""
        young = [attempt for attempt in self._unwatched if now - attempt.began <= PIPE_DELAY]
        for attempt in self._unwatched:
            if attempt.processes.pipe >= 0 and now - attempt.began > PIPE_DELAY:
                self._watch_pipe(attempt)
        self._unwatched = young

    def finish_ended(self, now: float) -> None:
        if self.finisher.endings and now >= self._holds_results_until:
            for ending in self.finisher.advance(now):
                self._report(ending, now)

    def tick(self, now: float) -> None:
        self._suspect_the_run_folder(now)
        self._parts.logs.matchers.tick(now)
        due = [attempt for attempt in self.attempts.values() if self._limits.is_due(attempt, now)]
        if due or now >= self.monitor.next_scan:
            self.monitor.scan(now)
        for attempt in due:
            self._limits.enforce(attempt, now)
        self._follow_batch_scripts(now)
        self._follow_services(now)
        for attempt in self.attempts.values():
            if now - attempt.began > SHORT:
                attempt.capture.spill()
            if isinstance(attempt, WorkerAttempt) and attempt.has_started and not attempt.has_ended:
                self._progress.announce(attempt)
            if attempt.reporter and attempt.reporter.is_behind and not attempt.has_ended:
                attempt.read_metrics()
        if self.queue and now - self.progress_at > QUEUE_PATIENCE and not self._allocator.fits(self.queue[0].size):
            self.give_back()
        if self._warm_slots.tick(now) or (self._allocator.abandoned and self._allocator.recover()):
            self._mailbox.send(self._allocator.written_off())

    def repeat_metrics(self) -> None:
        """For a new coordinator."""
        for attempt in self.attempts.values():
            if attempt.reporter:
                attempt.reporter.repeat()

    def make_up_for_pause(self, seconds: float) -> None:
        self._parts.logs.matchers.make_up_for_pause(seconds)
        for attempt in self.attempts.values():
            attempt.make_up_for_pause(seconds)
        for service in self._warm_slots.services:
            service.make_up_for_pause(seconds)

    def _follow_services(self, now: float) -> None:
        for service in self._warm_slots.services:
            service.tick(self._parts.threads, now)
        for attempt in self.attempts.values():
            if attempt.state in _NEEDS_ITS_SERVICE and (verdict := service_checks.of_a_failed_service(attempt)):
                attempt.stop(verdict, now)

    def _follow_batch_scripts(self, now: float) -> None:
        scripts = [attempt for attempt in self.attempts.values() if isinstance(attempt, BatchAttempt)]
        signals, self.user_signals = self.user_signals, []
        to_warn = [attempt for attempt in scripts if attempt.is_warning_due(self.is_time_ending, now)]
        if to_warn or (scripts and signals):
            self.monitor.scan(now)
        for attempt in to_warn:
            attempt.warn_now(self._parts.helpers, now)
        for attempt in scripts:
            attempt.follow(now)
            for number in signals:
                attempt.signal_shell(number)

    def _take_what_fits(self, now: float) -> list[Attempt]:
        taken = []
        while self.queue and not self._short_tasks.can_run(work := self.queue[0], now):
            warm = self._warm_slots.claim(work, now) if work.stage.has_warm_slots else None
            if not (warm or self._allocator.fits(work.size)):
                break
            self.queue.popleft()
            if warm and self._short_calls.start(work, warm, now):
                continue
            attempt = self._take(work, now, warm)
            self._progress.add_start(work.task, attempt.start_time, attempt.gpus)
            self._starter.prepare(attempt, now)
            taken.append(attempt)
        if self.queue and not self._allocator.fits(self.queue[0].size):
            self._warm_slots.make_room(self.queue[0], now)
        return taken

    def _take(self, work: Work, now: float, warm: WarmSlot | None = None) -> Attempt:
        slot = warm.slot if warm else self._allocator.take(work.size, now)
        arguments = work, slot, self._parts.logs, Moment(now, outcome.time_of_day(self._parts.clock))
        on_exit = self.finisher.add
        if work.stage.spec.body.has_own_job:
            return self._add(BatchAttempt(*arguments, on_exit, self._parts.job, self._mailbox))
        attempt = (
            WorkerAttempt(*arguments, on_exit, warm.worker) if warm and warm.worker else Attempt(*arguments, on_exit)
        )
        if warm:
            self._warm_slots.add(warm, attempt)
        return self._add(attempt)

    def _add(self, attempt: Attempt) -> Attempt:
        attempt.usage.oom_kills_before = self.monitor.oom_kills
        self.attempts[attempt.work.task] = attempt
        return attempt

    def _follow(self, attempt: Attempt) -> None:
        """A worker's processes and pipe are its pool's to follow."""
        if not isinstance(attempt, WorkerAttempt):
            self._by_child.update(dict.fromkeys(attempt.processes.leaders, attempt))
            self._unwatched.append(attempt)
        if not attempt.is_warm:
            self._own_peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + _OWN_GROWTH_KB

    def _is_short_and_fits(self, work: Work, now: float) -> bool:
        return self._allocator.fits(work.size) and self._short_tasks.can_run(work, now)

    def _run_short_tasks(self, now: float) -> None:
        self._own_peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + _OWN_GROWTH_KB
        left = self._short_tasks.run(self.queue, self._own_peak_kb, now)
        self.progress_at = left.at
        for child, task in left.tasks.items():
            self._make_an_attempt_of_a_task(child, task, left.at)
        for ended in left.exits:
            self._exited(ended, left.at)
        self._parts.poller.wake()

    def _make_an_attempt_of_a_task(self, child: Child, task: ShortTask, now: float) -> None:
        attempt = self._add(Attempt(task.work, task.slot, self._parts.logs, task.began, self.finisher.add))
        attempt.sources, attempt.has_started = task.precedent.sources, True
        attempt.files.folder, attempt.files.metrics = task.precedent.template.folder, task.metrics
        attempt.processes.adopt(child)
        attempt.processes.pipe = task.pipe
        attempt.enter(State.RUNNING)
        if task.output:
            attempt.capture.feed(task.output, now)
        self._follow(attempt)

    def _run_short_calls(self, now: float, next_tick: float) -> None:
        left = self._short_calls.run(self.queue, now, next_tick)
        self.progress_at = left.at
        for call in left.calls:
            self._make_an_attempt_of_a_call(call, left.at)
        if self.queue or self.finisher.endings:
            self._parts.poller.wake()

    def _make_an_attempt_of_a_call(self, call: ShortCall, now: float) -> None:
        worker = call.worker
        attempt = WorkerAttempt(call.work, call.warm.slot, self._parts.logs, call.began, self.finisher.add, worker)
        self._warm_slots.add(call.warm, self._add(attempt))
        attempt.sources, attempt.has_started = self._starter.sources_for(attempt), True
        attempt.files.folder, attempt.files.metrics = worker.folder, call.variables["OUTLAST_METRICS"]
        attempt.join_its_worker()
        attempt.enter(State.RUNNING)
        for part in call.heard:
            worker.hear(part, now)

    def _exited(self, ended: Exit, now: float) -> None:
        parts = self._parts
        parts.containers.exited(ended)
        if ended.child in self._warm_slots.living:
            for each in self._warm_slots.exited(ended, now):
                each.exited(ended, self._own_peak_kb, now)
        elif attempt := self._by_child.pop(ended.child, None):
            if ended.code and len(attempt.processes.leaders) > 1:
                self.monitor.scan(now)
            attempt.exited(ended, self._own_peak_kb, now)
        elif ended.child in parts.helpers.running:
            parts.helpers.exited(ended.child, ended.code)

    def _watch_pipe(self, attempt: Attempt) -> None:
        poller, processes, search = self._parts.poller, attempt.processes, attempt.capture.search

        def read(now: float) -> None:
            if not attempt.read(now):
                poller.close(processes.pipe)
                processes.pipe = -1
            elif search and search.is_far_behind():
                poller.pause(processes.pipe, search.is_far_behind)

        poller.watch(processes.pipe, read)

    def _suspect_the_run_folder(self, now: float) -> None:
        """If it is that folder which hangs, we now hang with it, and the pause counts against no attempt."""
        if any(attempt.job and attempt.job.blocked_for(now) > PROBE_AFTER for attempt in self.attempts.values()):
            with contextlib.suppress(OSError):
                self._parts.backlog.check()

    def _free_its_slot(self, attempt: Attempt, verdict: Diagnosis | None, now: float) -> None:
        if self._warm_slots.holds(attempt):
            is_written_off = self._warm_slots.release(attempt, verdict, now)
        elif is_written_off := attempt.processes.is_abandoned:
            self._allocator.abandoned.append(attempt)
        else:
            self._allocator.put_back(attempt.work.size, attempt.slot)
        if is_written_off:
            self._mailbox.send(self._allocator.written_off())

    def _report(self, ending: Ending, now: float) -> None:
        attempt, verdict, work = ending.attempt, ending.verdict, ending.attempt.work
        if self._warm_slots.holds(attempt):
            self._warm_slots.note_overlap(attempt, now)
        if attempt.overlap and attempt.findings:
            attempt.findings.overlap = outcome.rounded(min(attempt.overlap, ending.wall))
        findings.add_provenance(attempt, verdict, self._progress.ids_of(attempt.manifests), ending.left_nothing)
        if attempt.service_notice:  # last, so that the script's own traceback cannot push it out of sight
            attempt.capture.feed(attempt.service_notice.encode(errors="replace"), now)
        log = attempt.capture.close()
        del self.attempts[work.task]
        if isinstance(attempt, WorkerAttempt) and isinstance(attempt.spec.body, Map) and verdict is None:
            attempt.forget_saved_rows()
        self._free_its_slot(attempt, verdict, now)
        if verdict is None and work.extras.gang is None:
            self._progress.successes.append(outcome.success(attempt, ending.wall, log, attempt.findings))
            return
        self.send_progress(now)
        self._parts.logs.flush()
        result = outcome.report(attempt, verdict, ending.wall, log, attempt.findings)
        self._mailbox.send(messages.AttemptEnded(work.task, work.number, result))
        self._mailbox.expect_reply(now)
        if verdict:
            self._on_failure(verdict)
