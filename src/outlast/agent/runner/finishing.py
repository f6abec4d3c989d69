"""From EXITED to JUDGED. Each step may have to wait, and none holds up the agent or another attempt."""

from __future__ import annotations

import dataclasses
import math
import signal
from dataclasses import dataclass

from ...base.io.file_jobs import HUNG_AFTER
from ...base.io.retry import NFS_DELAY, RETRY_EVERY, may_pass
from ...base.text import duration, megabytes, printable, some_of
from ...protocol import messages
from ...protocol.causes import Cause, Hint, Reason
from ...protocol.outcomes import Diagnosis
from ..attempts import trees
from ..attempts.attempt import Attempt, State
from ..helpers import Routine
from ..workers.attempt import WorkerAttempt
from . import collecting, diagnosis, findings, outcome, service_checks, shard_checks
from .limits import UNSEARCHED, Limits, of_skipped_output
from .parts import AgentParts
from .process_monitor import ProcessMonitor

SHORT = 0.5  # an attempt shorter than this gets no log file, and if it succeeds no look for what it left
LINGER = 2.0  # for a process that outlives the script and still holds its output, such as `> >(gzip)`
WRITER_PATIENCE, WRITER_POLL_EVERY = 600.0, 0.2
AFTER_TROUBLE = 10.0  # an attempt that fails so soon after the run folder has may have failed of that


@dataclass(eq=False)
class Ending:
    """An attempt whose own processes have ended, and what has been found of it since."""

    attempt: Attempt
    verdict: Diagnosis | None = None  # from COLLECTING on, None is a success so far
    is_output_sound: bool = False
    left_nothing: bool = False
    next_job_at: float = 0.0

    @property
    def ended_at(self) -> float:
        assert self.attempt.ended_at is not None
        return self.attempt.ended_at

    @property
    def wall(self) -> float:
        return self.ended_at - self.attempt.began


class Finisher:
    """An attempt is JUDGED only when all of its processes have been ended."""

    def __init__(
        self, parts: AgentParts, attempts: dict[int, Attempt], monitor: ProcessMonitor, limits: Limits
    ) -> None:
        self._parts, self._attempts, self._monitor, self._limits = parts, attempts, monitor, limits
        self._setup = parts.job.setup
        self._explained_oom_kills = 0  # the count when an attempt was last judged to have had one
        self.endings: list[Ending] = []
        self.waits_for_files_until = math.inf  # until the agent has to go

    def add(self, attempt: Attempt) -> None:
        self.endings.append(Ending(attempt, is_output_sound=attempt.is_output_sound))

    def advance(self, now: float) -> list[Ending]:
        """Take each as far as it can go now. Returns those that are JUDGED, and forgets them."""
        quiet = [ending for ending in self.endings if self._is_quiet(ending, now)]
        if doubtful := [ending.attempt for ending in quiet if not _is_a_plain_success(ending)]:
            self._monitor.find_remains(doubtful, now)
        for ending in quiet:
            self._kill_remains(ending.attempt, now)
        for ending in self.endings:
            if ending.attempt.state is State.READING:
                self._read(ending, now)
            if ending.attempt.state is State.COLLECTING:
                self._collect(ending, now)
        judged = [ending for ending in self.endings if ending.attempt.state is State.JUDGED]
        self.endings = [ending for ending in self.endings if ending.attempt.state is not State.JUDGED]
        return judged

    # EXITED and AWAITING_WRITERS

    def _is_quiet(self, ending: Ending, now: float) -> bool:
        """Whether what it left running has had its time."""
        attempt, processes = ending.attempt, ending.attempt.processes
        if attempt.state not in (State.EXITED, State.AWAITING_WRITERS):
            return False
        if processes.pipe >= 0 and not attempt.read(now):
            self._close_pipe(attempt)
        if attempt.state is State.EXITED:
            if self._is_too_early(ending, now):
                return False
            has_left_some = processes.kill_at is None and (processes.pipe >= 0 or processes.has_survivors)
            if not (attempt.code == 0 and has_left_some and (attempt.files.output or attempt.spec.outputs)):
                return True
            attempt.enter(State.AWAITING_WRITERS)
        return self._have_writers_ended(ending, now)

    def _is_too_early(self, ending: Ending, now: float) -> bool:
        attempt, processes = ending.attempt, ending.attempt.processes
        if not processes.is_abandoned and self._parts.containers.may_have_one(processes.leaders):
            return True
        if processes.kill_at is not None:
            if processes.tree and not processes.is_abandoned:
                return True
        elif processes.pipe >= 0 and now < ending.ended_at + LINGER:
            return True
        is_recent = now < ending.ended_at + self._parts.job.result_delay
        return is_recent and attempt.stopped_for is None and attempt.may_have_steps

    def _have_writers_ended(self, ending: Ending, now: float) -> bool:
        attempt = ending.attempt
        if attempt.job is None:
            if now >= ending.next_job_at:
                self._monitor.scan(now)
                tree, paths = attempt.processes.tree, attempt.files.all_outputs
                attempt.job = self._parts.threads.start(lambda note: trees.has_open(tree, paths, note), now)
            return False
        if not attempt.job.is_done:
            if reason := self._limits.of_a_hung_job(attempt, now):
                attempt.stopped_for = reason
                attempt.drop_job()
            return reason is not None
        job, attempt.job, ending.next_job_at = attempt.job, None, now + WRITER_POLL_EVERY
        try:
            if not job.result():
                ending.next_job_at = now
                return True
        except OSError:
            pass
        if now > ending.ended_at + WRITER_PATIENCE:
            attempt.stopped_for = Diagnosis(Cause.BAD_OUTPUT, "a process that it left running never closed its output")
        return now > ending.ended_at + WRITER_PATIENCE

    def _kill_remains(self, attempt: Attempt, now: float) -> None:
        if attempt.processes.pipe >= 0:
            if attempt.processes.kill_at is None:
                notice = b"outlast: killed what the script left running; end it with `wait` to let that finish\n"
                attempt.capture.feed(notice, now)
            self._close_pipe(attempt)
        attempt.processes.signal(signal.SIGKILL)
        attempt.capture.flush(now)
        attempt.enter(State.READING)

    def _close_pipe(self, attempt: Attempt) -> None:
        self._parts.poller.close(attempt.processes.pipe)
        attempt.processes.pipe = -1

    # READING

    def _read(self, ending: Ending, now: float) -> None:
        attempt = ending.attempt
        if attempt.read_metrics(is_whole=True) or self._awaits_its_patterns(attempt, now):
            return
        if service_checks.awaits_a_probe(attempt, ending.ended_at, now):
            return
        is_alone = self._setup.in_job and not self._setup.in_allocation and len(self._attempts) == 1
        kills = self._monitor.oom_kills
        verdict = outcome.judge(attempt, kills, had_the_job_to_itself=is_alone and kills > self._explained_oom_kills)
        if verdict and verdict.cause is Cause.OOM:
            self._explained_oom_kills = kills
        ending.verdict = attempt.refined(verdict or of_skipped_output(attempt))
        attempt.findings = findings.measure(attempt, ending.ended_at, now)
        attempt.enter(State.COLLECTING)

    def _awaits_its_patterns(self, attempt: Attempt, now: float) -> bool:
        """Only where they can still change the verdict."""
        search, limit = attempt.capture.search, attempt.work.size.time
        if not (search and search.pieces) or attempt.stopped_for:
            return False
        if attempt.code == 0 and not (search.patterns.can_stop or search.patterns.done):
            return False
        if now - max(attempt.ended_at or 0, attempt.began + (limit or math.inf) - HUNG_AFTER) > HUNG_AFTER:
            why = f"it reached its `time` of {duration(limit or 0)}, while its patterns were still searching its log"
            attempt.stopped_for = Diagnosis(Cause.TIMEOUT, f"{why}. Make them simpler")
        elif now - search.moved_at > HUNG_AFTER:
            attempt.stopped_for = attempt.unwanted_for
        return attempt.stopped_for is None

    # COLLECTING and VERIFYING

    def _collect(self, ending: Ending, now: float) -> None:
        attempt, parts = ending.attempt, self._parts
        if attempt.job is None:
            if now < ending.next_job_at:
                return
            may_await_peers = attempt.work.size.nodes > 1 and now < ending.ended_at + NFS_DELAY
            order = collecting.Order(ending.verdict, ending.is_output_sound, may_await_peers)
            attempt.job = parts.threads.start(
                lambda note: collecting.collect(attempt, order, parts.backlog, note),
                now,
                collecting.uses_files(attempt),
            )
        job = attempt.job
        if not job.is_done:
            if ending.verdict and job.blocked_for(now) > HUNG_AFTER:  # it has failed whatever its files show
                self._conclude(ending, ending.verdict)
            elif reason := self._limits.of_a_hung_job(attempt, now):
                self._conclude(ending, reason)
            return
        attempt.job = None
        try:
            self._take_collected(ending, job.result(), now)
        except OSError as error:
            self._after_an_error(ending, error, now)

    def _take_collected(self, ending: Ending, collected: collecting.Collected, now: float) -> None:
        if collected.must_verify:
            ending.attempt.enter(State.VERIFYING)
            self._parts.helpers.start(self._verify(ending))
        elif collected.must_await_peers:
            ending.next_job_at = now + RETRY_EVERY
        else:
            ending.attempt.findings, ending.left_nothing = collected.findings, collected.left_nothing
            self._conclude(ending, collected.verdict)

    def _after_an_error(self, ending: Ending, error: OSError, now: float) -> None:
        if ending.verdict:
            self._conclude(ending, ending.verdict)
        elif may_pass(error) and now < min(self.waits_for_files_until, ending.ended_at + self._setup.outage):
            ending.next_job_at = now + RETRY_EVERY
        else:  # the next job only clears up
            cause = Cause.TRANSIENT if may_pass(error) else Cause.BAD_OUTPUT
            ending.verdict = Diagnosis(cause, f"its output could not be kept: {error}")

    def _verify(self, ending: Ending) -> Routine:
        ending.verdict = yield from shard_checks.verify(ending.attempt, self._parts.environment.own_code)
        ending.is_output_sound = ending.verdict is None
        ending.attempt.enter(State.COLLECTING)

    # JUDGED

    def _conclude(self, ending: Ending, verdict: Diagnosis | None) -> None:
        attempt = ending.attempt
        attempt.drop_job()
        ending.verdict = verdict and self._explained(attempt, verdict)
        attempt.enter(State.JUDGED)
        if attempt.capture.search and attempt.capture.search.has_skipped:
            text = f"{attempt.spec.name}: {UNSEARCHED}, which was skipped. Make them simpler."
            self._parts.mailbox.send(messages.HealthWarning(text))

    def _explained(self, attempt: Attempt, verdict: Diagnosis) -> Diagnosis:
        """With what is known beyond the attempt's own end."""
        if verdict.whole_allocation and isinstance(attempt, WorkerAttempt) and attempt.has_advanced:
            return dataclasses.replace(verdict, whole_allocation=False)  # the next goes on from there
        if verdict.reason is Reason.SERVICE_LOST and isinstance(attempt, WorkerAttempt) and attempt.has_advanced:
            return dataclasses.replace(verdict, resume=True)
        if attempt.processes.is_abandoned:
            pids = some_of([f"{process.pid} ({printable(process.name)})" for process in attempt.processes.tree]) or "it"
            return dataclasses.replace(verdict, why=f"{verdict.why}; {pids} could not be killed, and was abandoned")
        if verdict.cause not in (Cause.ERROR, Cause.BAD_OUTPUT) or attempt.stopped_for or verdict.hint is Hint.FINAL:
            return verdict
        if attempt.work.size.shares_a_gpu and diagnosis.shows_full_gpu(attempt.capture.tail) and not verdict.suspects:
            return dataclasses.replace(verdict, why=self._of_a_shared_gpu(attempt), reason=Reason.SHARED_GPU_FULL)
        if self._has_failed_with_the_folder(attempt):
            why = f"{verdict.why}, while the run folder's filesystem was failing"
            return dataclasses.replace(verdict, cause=Cause.TRANSIENT, why=why, hint=None)
        return verdict

    def _of_a_shared_gpu(self, attempt: Attempt) -> str:
        why = f"{diagnosis.describe_exit(attempt.code or 0)}; the GPU that it shared ran out of memory"
        sharers = (each for each in self._attempts.values() if each.gpus == attempt.gpus)
        most, task = max((each.usage.gpus.peak_memory_mb, each.work.id) for each in sharers if each.usage.gpus)
        return f"{why}, of which {printable(task)} had {megabytes(most)}" if most and task != attempt.work.id else why

    def _has_failed_with_the_folder(self, attempt: Attempt) -> bool:
        """Whether what looks like the task's own error came while the run folder was failing."""
        parts = self._parts
        parts.mailbox.send(messages.Progress([], []))  # which shows whether writes fail just now
        has_failed = parts.backlog.failed_at > max(attempt.began, (attempt.ended_at or 0) - AFTER_TROUBLE)
        return has_failed or diagnosis.blames_folder(attempt.capture.tail, parts.backlog.folder.path)


def _is_a_plain_success(ending: Ending) -> bool:
    """The next scan finds whatever such an attempt has left."""
    attempt, processes = ending.attempt, ending.attempt.processes
    is_undisturbed = processes.pipe < 0 and processes.kill_at is None and b"Killed" not in attempt.capture.tail
    return attempt.code == 0 and ending.wall < SHORT and is_undisturbed
