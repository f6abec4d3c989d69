"""The agent's loop: it obeys its coordinator, says that it is alive, and ends itself when it is of no more use.

It waits only in `Poller`, and on the run folder. Users' paths are left to threads, and their patterns to processes.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import sys
import time

from ..base.clock import Clock
from ..base.errors import assert_never
from ..base.io.retry import RETRY_EVERY
from ..base.io.spool import Spool
from ..base.process import procs
from ..base.process.signals import USER_SIGNALS
from ..base.text import duration, plural
from ..protocol import messages
from ..protocol.causes import Cause, HealthCheck, Reason, StopKind
from ..protocol.messages import Departure, Setup, ToAgent
from ..protocol.outcomes import Diagnosis
from ..protocol.programs import TIME_IS_ENDING
from ..protocol.resources import Capacity
from .attempts.attempt import Attempt
from .backlog import Backlog
from .health import injection
from .health.gpu_checks import Symptom
from .health.gpu_sampling import GpuSampler
from .health.monitor import HealthMonitor
from .health.schedule import HealthSchedule
from .launch.work import NO_EXTRAS, StageSetup, Work
from .node.scratch import Scratch
from .runner.heartbeat import has_news_for_a_pruner, heartbeat
from .runner.parts import AgentParts
from .runner.supervisor import PIPE_DELAY, Supervisor
from .schedulers.registry import job_for

TICK = 0.2  # between polls of limits, health and whether to leave
QUICK_TICK = 0.05  # while attempts are being ended
HURRIED_FOR, HURRIED_WAIT = 0.1, 0.02  # after a start, a pipe is not watched yet and a report not synced yet
PAUSE = 5.0  # a longer gap in the loop means that the node stood still
END_MARGIN = 12.0  # before the allocation ends: time to stop tasks and say so
LATE_START = 20.0  # that a job may have run before its agent began to count
WHOLE_ALLOCATION = 0.8  # an attempt that had this share of one would not fit the next either
FORGOTTEN_AFTER = 120.0  # beyond `idle`, when even the coordinator has not dismissed us
LAST_WORDS_SECONDS = 5.0  # for a failing folder, once we have been told to go
IDLE_WITH_WRITE_OFFS = 5.0  # with unkillable processes holding part of our share; a new agent would have all of it
TERM_FOLLOWS_CONT = 1.5  # within this, when Slurm ends a job
SYNC_EVERY, SYNC_SHARE = 0.02, 0.1  # the least time between syncs, and the most of our time that they may take
LONGEST_BETWEEN_SYNCS = 5.0  # even after one in which the folder hung, or the node stood still


class Agent:
    """Runs the attempts that it is sent, on this node. It reports each one's end exactly once, and decides nothing."""

    def __init__(
        self, backlog: Backlog, setup: Setup, scratch: Scratch, clock: Clock, born: float, guardian: int
    ) -> None:
        self._setup, self._clock, self._guardian = setup, clock, guardian
        self._job = job_for(setup)
        self._parts = parts = AgentParts.make(self._job, backlog, scratch, clock)
        self._share, self._allocator, self._environment = parts.share, parts.allocator, parts.environment
        self._backlog, self._mailbox, self._poller = backlog, parts.mailbox, parts.poller
        self._helpers, self._warm_slots = parts.helpers, parts.warm_slots
        self._tasks = Supervisor(parts, self._on_failure)
        self._preemption_watch = self._job.preemption_watch(self._environment.node, self._on_preemption)
        self._monitor = HealthMonitor(parts, self._tasks)
        self._health = HealthSchedule(parts, self._monitor, GpuSampler(parts, self._tasks))
        self._stages: dict[str, StageSetup] = {}
        self._to_give_back: list[int] = []  # tasks that were stopped before they had started
        self._born = self._busy_at = born
        self._ends_at = born + setup.walltime if setup.walltime else None
        self._next_beat = self._next_sync = self._next_tick = self._next_watch = 0.0
        self._has_greeted = False
        self._leaving: Departure | None = None
        self._has_a_child_ended = False
        self._was_terminated = self._has_answered_term = self.has_script_failed = False

    def run(self) -> None:
        self._poller.wake_on_signals()
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGCONT, TIME_IS_ENDING, *USER_SIGNALS):
            signal.signal(number, self._on_signal)
        if self._mailbox.bell:
            self._poller.watch(self._mailbox.bell.fileno(), self._mailbox.answer_the_bell)
        now = self._clock.monotonic()
        while self._leaving is None or self._tasks.attempts or self._warm_slots.is_stopping:
            now = self._wait(now)
            self._step(now)
            if self._leaving:
                self._warm_slots.retire_all(now)
        self._tasks.send_progress(now)
        self._mailbox.send(messages.Bye(self._leaving))
        self._sync()
        self._drain_backlog()

    def _drain_backlog(self) -> None:
        backlog = self._backlog
        while backlog.error and not backlog.is_hopeless:
            now = self._clock.monotonic()
            if self._was_terminated:
                self._limit_wait_for_folder(now)
            if now > self._tasks.finisher.waits_for_files_until or backlog.failing_for(now) > self._setup.outage:
                return
            time.sleep(RETRY_EVERY)
            backlog.retry(self._clock.monotonic())

    def _limit_wait_for_folder(self, now: float) -> None:
        """We have to go, so a folder that fails gets only a few more seconds."""
        finisher = self._tasks.finisher
        finisher.waits_for_files_until = min(finisher.waits_for_files_until, now + LAST_WORDS_SECONDS)

    def _wait(self, before: float) -> float:
        """Until there is output, a signal, or something due. Takes the output, and returns the time."""
        wait = min(self._next_tick, self._mailbox.next_read) - self._clock.monotonic()
        if before - self._tasks.progress_at < HURRIED_FOR:
            wait = min(wait, HURRIED_WAIT)
        if self._backlog.is_full:  # no more output is read, so the tasks wait for the folder too
            time.sleep(QUICK_TICK)
            ready = []
        else:
            ready = self._poller.wait(wait)
        now = self._clock.monotonic()
        if now - before > PAUSE:
            self._tasks.make_up_for_pause(now - before)
            self._helpers.make_up_for_pause(now - before)
            self._busy_at += now - before
        self._poller.read(ready, now)
        return now

    def _step(self, now: float) -> None:
        tasks = self._tasks
        if self._was_terminated and not self._has_answered_term:
            self._has_answered_term = True
            self._limit_wait_for_folder(now)
            self._leave(Departure(Cause.PREEMPTED, "its allocation was told to end"), now)
        if self._has_a_child_ended or now >= self._next_tick:
            self._has_a_child_ended = False
            tasks.reap(now)
        if now >= self._mailbox.next_read:
            for message in self._mailbox.receive(is_idle=not tasks.attempts):
                self._obey(message, now)
            self._give_back_the_stopped()
        if now >= self._next_tick or (self._health.is_awaited and not self._has_greeted):
            self._next_tick = now + (QUICK_TICK if tasks.is_stopping else TICK)
            self._tick(now)
        if now >= self._next_watch:
            self._next_watch = now + PIPE_DELAY
            tasks.watch_pipes(now)
        tasks.finish_ended(now)
        must_wait = self._health.is_awaited or self._backlog.error
        tasks.start_what_fits(now, not (self._leaving or self._was_terminated or must_wait), self._next_tick)
        if self._setup.in_job and self._clock.monotonic() >= self._next_sync:  # short tasks may have taken a while
            self._sync()

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGCHLD:
            self._has_a_child_ended = True
        elif number == signal.SIGTERM:
            self._was_terminated = True
            self._tasks.take_the_long_way(math.inf)
        elif number == signal.SIGCONT and self._setup.in_job:
            # Slurm sends CONT, then TERM, to every process. A task can answer TERM with exit 0 before ours arrives.
            self._tasks.hold_results(self._clock.monotonic() + TERM_FOLLOWS_CONT)
        elif number in USER_SIGNALS:
            self._tasks.user_signals.append(number)
        elif number == TIME_IS_ENDING:
            self._tasks.is_time_ending = True

    def _sync(self) -> None:
        """Other hosts see nothing of a file on NFS until it is flushed."""
        began = self._clock.monotonic()
        self._backlog.write(self._parts.logs.packed, Spool.sync)
        self._mailbox.sync()
        took = self._clock.monotonic() - began
        self._next_sync = began + min(max(SYNC_EVERY, took / SYNC_SHARE), LONGEST_BETWEEN_SYNCS)

    def _obey(self, message: ToAgent, now: float) -> None:  # noqa: C901, PLR0912 (a table, one case to a message)
        if isinstance(message, messages.StartTasks):
            self._accept(message, now)
        elif isinstance(message, Setup):
            self._get_in_step(message, now)
        elif isinstance(message, messages.DefineStage):
            self._stages[message.spec.name] = StageSetup(message.spec)
        elif isinstance(message, messages.StoreFile):
            (self._warm_slots.launcher if message.is_binary else self._environment).store(message)
        elif isinstance(message, messages.StopTask):
            self._stop(message.task, message.how, now)
        elif isinstance(message, messages.TimeLeft):
            self._ends_at = now + message.seconds
        elif isinstance(message, messages.Quit):
            self._limit_wait_for_folder(now)
            self._leave(Departure(Cause.CANCELLED, "it was dismissed"), now)
        elif isinstance(message, messages.CheckHealth):
            self._health.ask()
        elif isinstance(message, messages.AvoidGpus):
            self._monitor.avoid_gpus(message.gpus)
        elif isinstance(message, messages.Recall):  # the other ranks of a task on several nodes may have started
            self._tasks.give_back([work.task for work in self._tasks.queue if work.extras.gang is None])
        elif isinstance(message, messages.SiteChanged):
            self._follow_site(message.script_setup, message.cpus)
        elif isinstance(message, messages.InjectFault):
            self._tasks.monitor.scan(now)
            self._helpers.start(
                injection.inject(message, self._tasks.attempts, self._mailbox, self._monitor.fail_a_drill)
            )
        else:
            assert_never(message)

    def _get_in_step(self, setup: Setup, now: float) -> None:
        """With a new coordinator: tell it what runs here. It hands out again whatever was only queued."""
        self._tasks.queue.clear()
        self._tasks.send_progress(now)
        self._follow_site(setup.script_setup, setup.cpus)
        self._monitor.repeat()
        self._tasks.repeat_metrics()
        self._mailbox.send(messages.InStep(setup.lease, list(self._tasks.attempts)))
        self._busy_at = now

    def _follow_site(self, script_setup: str, most_cpus: int | None) -> None:
        self._environment.site_setup = script_setup
        cpus = self._job.cpus(most_cpus)
        if cpus != self._share.cpus:
            self._allocator.add_cpus(cpus - self._share.cpus)
            self._share = self._share._replace(cpus=cpus)
            self._mailbox.send(messages.Resized(cpus))

    def _accept(self, message: messages.StartTasks, now: float) -> None:
        self._give_back_the_stopped()
        stage, size = self._stages[message.stage], message.size
        works = [
            Work(task, number, id_, extras or NO_EXTRAS, stage, size, call)
            for task, number, id_, extras, call in message.tasks
        ]
        self._tasks.accept(works, now)
        self._busy_at = now
        if self._leaving or self._monitor.unhealthy_since is not None:
            self._tasks.give_back()

    def _stop(self, task: int, how: StopKind, now: float) -> None:
        if how is StopKind.PEER_DONE:  # the first rank may have finished before this one was even taken up
            self._tasks.start_out_of_turn(task, now)
        attempt = self._tasks.attempts.get(task)
        if attempt is None:
            self._to_give_back.append(task)
            return
        if how is StopKind.PEER_WARNED or (attempt.processes.living and not attempt.processes.tree):
            self._tasks.monitor.scan(now)
        has_nothing_to_warn = attempt.only_holds_the_node and not attempt.processes.tree
        if how is StopKind.PEER_DONE or (how is StopKind.PEER_WARNED and has_nothing_to_warn):
            attempt.stop(Diagnosis(None), now)
        elif how is StopKind.PEER_WARNED:
            self._interrupt(attempt, Diagnosis(Cause.TIMEOUT, "another of its nodes had to stop"), now)
        elif how is StopKind.PEER_FAILED:
            attempt.stop(Diagnosis(Cause.CANCELLED, "another of its nodes failed"), now)
        else:
            attempt.stop(Diagnosis(Cause.CANCELLED, "it was cancelled"), now)

    def _give_back_the_stopped(self) -> None:
        """Together, since each would cost a pass over the queue."""
        if self._to_give_back:
            self._tasks.give_back(self._to_give_back)
            self._to_give_back = []

    def _interrupt(self, attempt: Attempt, verdict: Diagnosis, now: float) -> None:
        """End an attempt, with time to save its state if it can."""
        checkpoint = attempt.spec.checkpoint
        if checkpoint and verdict.cause in (Cause.PREEMPTED, Cause.TIMEOUT) and not attempt.has_ended:
            left = self._ends_at - now - END_MARGIN / 2 if self._ends_at else checkpoint["grace"]
            attempt.warn(verdict, checkpoint["signal"], now, min(checkpoint["grace"], left))
        else:
            attempt.stop(verdict, now)

    def _take_no_more(self, departure: Departure, now: float) -> None:
        """Say that we are leaving. The loop ends once the attempts that are running have been reported."""
        if self._leaving is None:
            self._leaving = departure
            self._tasks.give_back()
            self._mailbox.send(messages.Leaving(departure))
        self._tasks.monitor.scan(now)

    def _on_preemption(self) -> None:
        """Tasks that can save their state do so now. The others may yet finish, unless their steps got Slurm's TERM."""
        now, verdict = self._clock.monotonic(), Diagnosis(Cause.PREEMPTED, f"{self._job.scheduler} preempted its job")
        self._take_no_more(Departure(Cause.PREEMPTED, verdict.why), now)
        for attempt in self._tasks.attempts.values():
            if attempt.spec.checkpoint and not attempt.has_ended:
                self._interrupt(attempt, verdict, now)
            elif attempt.may_have_steps:
                attempt.disqualified = verdict

    def _leave(self, departure: Departure, now: float) -> None:
        """Take no more, and end the attempts that are running."""
        self._take_no_more(departure, now)
        verdict = Diagnosis(departure.cause, departure.why, departure.reason)
        is_out_of_time = self._was_terminated and self._ends_at is not None and now > self._ends_at - LATE_START
        if is_out_of_time and self._tasks.runs_a_batch_script:
            verdict = Diagnosis(Cause.TIMEOUT, "its job reached its time limit")
        for attempt in self._tasks.attempts.values():
            if attempt.has_ended and self._was_terminated and attempt.stopped_for is None:
                attempt.stopped_for = verdict  # held back, as it may have died of the same signal
            self._interrupt(attempt, verdict, now)

    def _tick(self, now: float) -> None:
        tasks = self._tasks
        self._helpers.enforce_deadlines(now)
        self._backlog.retry(now)
        self._monitor.watch_disk()
        self._health.tick(now, any(attempt.gpus for attempt in tasks.attempts.values()))
        if not (self._has_greeted or self._health.is_awaited):
            self._greet(now)
        if tasks.queue and self._allocator.lacks_files:
            most, limit = plural(self._allocator.most_attempts, "task"), self._allocator.open_files
            self._monitor.warn(f"only {most} run at once, since `ulimit -n` is {limit}. Raise it to run more.")
        tasks.tick(now)
        if now >= self._next_beat or has_news_for_a_pruner(tasks.attempts.values(), now):
            self._next_beat = now + self._setup.beat
            self._mailbox.send(heartbeat(self._environment.node, tasks.attempts.values(), now))
        if tasks.attempts or self._backlog.error:  # while the folder fails, no work could reach us
            self._busy_at = now
        if tasks.attempts and self._preemption_watch:
            self._helpers.start(self._preemption_watch)
            self._preemption_watch = None
        # A batch script has all of its job's time, and Slurm says when that is up.
        if self._ends_at and not tasks.runs_a_batch_script:
            self._stop_before_allocation_ends(self._ends_at - END_MARGIN, now)
        if not self._leaving:
            self._leave_if_useless(now)

    def _leave_if_useless(self, now: float) -> None:
        if (error := self._backlog.error) and self._backlog.failing_for(now) > self._setup.outage:
            why = f"{self._backlog.folder.path} could not be written for {duration(self._setup.outage)}"
            self._limit_wait_for_folder(now)
            self._leave(Departure(Cause.NODE_LOST, f"{why} ({error.strerror})"), now)
        elif self._backlog.is_hopeless:
            self._limit_wait_for_folder(now)
            self._leave(Departure(Cause.PREEMPTED, "its run's folder was moved or deleted"), now)
        elif self._mailbox.misunderstanding:
            why = messages.mismatch(self._environment.node, self._mailbox.misunderstanding)
            with contextlib.suppress(OSError):
                print(f"outlast: {why}.", file=sys.stderr, flush=True)
            self._leave(Departure(Cause.PREEMPTED, why), now)
        elif os.getppid() != self._guardian:
            self._leave(Departure(Cause.NODE_LOST, "its agent's guardian was killed"), now)
        elif now - self._busy_at > self._setup.idle + FORGOTTEN_AFTER:
            self._leave(Departure(Cause.PREEMPTED, "it was idle", Reason.IDLE), now)
        elif self._allocator.abandoned and now - self._busy_at > IDLE_WITH_WRITE_OFFS:
            why = "a process that cannot be killed holds it"
            for gpu in (gpu for attempt in self._allocator.abandoned for gpu in attempt.gpus):
                self._monitor.quarantine_gpu(gpu, Symptom(HealthCheck.UNKILLABLE, why))
            self._leave(
                Departure(Cause.PREEMPTED, "it holds a process that cannot be killed, so a new agent replaces it"), now
            )

    def _stop_before_allocation_ends(self, last_moment: float, now: float) -> None:
        """Warn those that can save their state in good time, stop the others at the last moment, and then leave."""
        walltime = last_moment - self._born
        why, reason = "its allocation ended", Reason.ALLOCATION_ENDED
        for attempt in self._tasks.attempts.values():
            checkpoint = attempt.spec.checkpoint
            notice = min(checkpoint["grace"], walltime / 2) if checkpoint else 0
            if now >= last_moment - notice and not (attempt.warned_for or attempt.stopped_for):
                had_it_all = not checkpoint and now - attempt.began > WHOLE_ALLOCATION * walltime
                self._tasks.monitor.scan(now)
                self._interrupt(attempt, Diagnosis(Cause.PREEMPTED, why, reason, whole_allocation=had_it_all), now)
        if now >= last_moment and not self._leaving:
            self._leave(Departure(Cause.PREEMPTED, why, reason), now)

    def _greet(self, now: float) -> None:
        self._has_greeted = True
        hello = messages.Hello(
            node=self._environment.node,
            capacity=Capacity(self._share.cpus, self._share.mem, len(self._share.gpus)),
            clock=self._clock.time(),
            walltime=self._ends_at and self._ends_at - now,
            shared=self._environment.is_shared,
            address=socket.gethostname(),
            rank=self._setup.rank,
            process=procs.identity(os.getpid()),
            protocol=messages.VERSION,
            gpus=self._allocator.numbers,
            job_id=self._job.id,
            restarts=self._job.restarts,
        )
        self._mailbox.send(hello)
        self._mailbox.expect_reply(now)

    def _on_failure(self, verdict: Diagnosis) -> None:
        self.has_script_failed = any(stage.spec.body.has_own_job for stage in self._stages.values())
        if verdict.cause not in (Cause.CANCELLED, Cause.PREEMPTED):
            self._tasks.give_back()
            points_here = verdict.cause in (Cause.NODE_FAULT, Cause.HANG) or verdict.hint is not None
            self._health.suspect(self._clock.monotonic(), strongly=points_here)
