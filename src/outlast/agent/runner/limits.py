"""Time and stall limits, rules that stop a task on sight, and how long its files may keep it waiting."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import signal

from ...base.io.file_jobs import HUNG_AFTER
from ...base.io.records import replace_file
from ...base.text import duration, printable
from ...protocol.causes import Cause
from ...protocol.outcomes import Diagnosis
from ..attempts import trees
from ..attempts.attempt import Attempt, State
from ..attempts.matchers import LONGEST_SEARCH
from ..attempts.processes import ABANDON_AFTER
from ..helpers import Call, Routine
from ..signatures import HANGS_AFTER
from . import diagnosis
from .parts import AgentParts

SILENCE_AFTER_WATCHDOG = 5.0
UNSEARCHED = f"its patterns failed, or took over {duration(LONGEST_SEARCH)}, on one part of its log"
_MOST_STACKS, _STACK_SECONDS = 8, 5.0
_MOST_PROCESSES = 12  # in the journal; the report has all
_BEING_ENDED = (State.WARNED, State.STOPPING, State.EXITED)


class Limits:
    """Ends, or warns, an attempt that has passed a limit of its own."""

    def __init__(self, parts: AgentParts) -> None:
        self._parts, self._outage = parts, parts.job.setup.outage
        self._py_spy = shutil.which("py-spy")
        self._examined: set[Attempt] = set()  # they have hung, and a report on that is being made

    def is_due(self, attempt: Attempt, now: float) -> bool:
        """Whether `enforce` has something to do, and so needs a fresh look at the processes."""
        if attempt.state is State.PREPARING:
            return bool(self.of_a_hung_job(attempt, now))
        if attempt.state is State.RUNNING:
            return bool(_by_patterns(attempt) or _passed_time(attempt, now) or _hang(attempt, now))
        return attempt.state in _BEING_ENDED and attempt.processes.kill_at is not None

    def enforce(self, attempt: Attempt, now: float) -> None:
        processes = attempt.processes
        if processes.kill_at is not None and now >= processes.kill_at:
            processes.signal(signal.SIGKILL)
            if now > processes.kill_at + ABANDON_AFTER and (processes.tree or processes.living):
                attempt.abandon(now)
        if attempt.state is State.WARNED:
            attempt.deliver_warning(now)
        elif attempt.state is State.PREPARING and (reason := self.of_a_hung_job(attempt, now)):
            attempt.stop(reason, now)
        elif attempt.state is State.RUNNING:
            self._enforce_while_running(attempt, now)

    def of_a_hung_job(self, attempt: Attempt, now: float) -> Diagnosis | None:
        """Why the attempt is to wait no longer for its job. A filesystem that hangs may well come back."""
        if not attempt.job or (seconds := attempt.job.blocked_for(now)) < HUNG_AFTER:
            return None
        path, limit = printable(attempt.job.path), attempt.work.size.time
        if reason := attempt.unwanted_for:
            return dataclasses.replace(reason, why=f"{reason.why}, while the filesystem of {path} did not answer")
        if limit and now - attempt.began >= limit:
            why = f"it reached its `time` of {duration(limit)}, while the filesystem of {path} did not answer"
            return Diagnosis(Cause.TIMEOUT, why)
        if seconds > self._outage:
            return Diagnosis(Cause.TRANSIENT, f"the filesystem of {path} did not answer for {duration(self._outage)}")
        return None

    def _enforce_while_running(self, attempt: Attempt, now: float) -> None:
        if ruled := _by_patterns(attempt):
            attempt.stop(ruled, now)
        elif limit := _passed_time(attempt, now):
            _time_out(attempt, limit, now)
        elif (hang := _hang(attempt, now)) and attempt not in self._examined:
            self._examined.add(attempt)
            self._parts.helpers.start(self._examine(attempt, hang))

    def _examine(self, attempt: Attempt, verdict: Diagnosis) -> Routine:
        """Save what helps to understand a hang, then end it."""
        processes = [printable(line) for line in trees.describe(attempt.processes.tree)]
        report = ["Processes:", *processes]
        pythons = [process for process in attempt.processes.tree if b"python" in _executable(process.pid)]
        if self._py_spy:
            for process in pythons[:_MOST_STACKS]:
                answer = yield Call([self._py_spy, "dump", "--nonblocking", "--pid", str(process.pid)], _STACK_SECONDS)
                report += ["", answer.output.rstrip()]
        path = self._parts.backlog.folder.hang_report(attempt.name)
        with contextlib.suppress(OSError):
            replace_file(path, "\n".join([*report, ""]).encode(errors="replace"))
        self._examined.remove(attempt)
        verdict = dataclasses.replace(verdict, processes=processes[:_MOST_PROCESSES])
        attempt.stop(verdict, self._parts.clock.monotonic())


def _executable(pid: int) -> bytes:
    try:
        return os.readlink(b"/proc/%d/exe" % pid)
    except OSError:
        return b""


def _by_patterns(attempt: Attempt) -> Diagnosis | None:
    search = attempt.capture.search
    if search is None:
        return None
    return diagnosis.by_rule(attempt.spec.rules, None, search.matched) or of_skipped_output(attempt)


def of_skipped_output(attempt: Attempt) -> Diagnosis | None:
    """It can be no success if a part of its log was not searched for what would have stopped it."""
    search = attempt.capture.search
    if search and search.has_skipped and search.patterns.can_stop:
        return Diagnosis(Cause.ERROR, f"{UNSEARCHED}, so its `stop` rules could not be applied. Make them simpler")
    return None


def _passed_time(attempt: Attempt, now: float) -> float | None:
    """Its `time`, once that is up, or so near that it must start to save its state."""
    limit, checkpoint = attempt.work.size.time, attempt.spec.checkpoint
    if limit is None or (attempt.only_holds_the_node and not checkpoint):
        return None
    return (
        limit
        if now - attempt.began - attempt.service_wait >= limit - (checkpoint["grace"] if checkpoint else 0)
        else None
    )


def _time_out(attempt: Attempt, limit: float, now: float) -> None:
    if checkpoint := attempt.spec.checkpoint:
        warning = Diagnosis(Cause.TIMEOUT, f"its `time` of {duration(limit)} was ending")
        attempt.warn(warning, checkpoint["signal"], now, attempt.began + attempt.service_wait + limit - now)
        return
    why, search = f"it reached its `time` of {duration(limit)}", attempt.capture.search
    if search and search.is_far_behind():
        why += ", while its patterns were still searching its log. Make them simpler"
    attempt.stop(Diagnosis(Cause.TIMEOUT, why), now)


def _hang(attempt: Attempt, now: float) -> Diagnosis | None:
    stall, capture = attempt.spec.stall, attempt.capture
    if capture.announced_hang and now - capture.output_at > SILENCE_AFTER_WATCHDOG:
        return Diagnosis(Cause.TRANSIENT, "it went silent after an NCCL timeout", line=HANGS_AFTER.decode())
    # In most trainers only the first rank prints.
    if stall and attempt.rank == 0 and capture.searched_until(now) - capture.progress_at > stall["after"]:
        what = f"no line matching /{stall['progress']}/" if stall.get("progress") else "nothing"
        return Diagnosis(Cause.HANG, f"it printed {what} for {duration(stall['after'])}")
    return None
