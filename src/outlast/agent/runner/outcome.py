"""What an attempt whose processes have ended amounts to."""

from __future__ import annotations

import dataclasses
import signal

from ...base.clock import Clock
from ...base.process.signals import SIGNALLED
from ...base.text import last_lines, megabytes
from ...protocol.causes import Cause, Reason
from ...protocol.outcomes import Diagnosis, Findings, LogPlace, Outcome, Success
from ..attempts.attempt import Attempt
from . import diagnosis

SIGKILLED = SIGNALLED + signal.SIGKILL
TIME_TO_BE_TOLD = 0.5  # an attempt that ends sooner after its warning may have had a handler all the same
_TICKS = 10_000  # to a second, in the times of a success


def judge(attempt: Attempt, oom_kills: int, had_the_job_to_itself: bool) -> Diagnosis | None:
    """None for a success, else the cause and its evidence. Missing outputs are judged apart."""
    code, capture, rules = attempt.code, attempt.capture, attempt.spec.rules
    if attempt.stopped_for and attempt.stopped_for.cause:
        return attempt.stopped_for
    if attempt.warned_for and not (capture.is_done and code == 0):
        return _after_warning(attempt, attempt.warned_for)
    if attempt.stopped_for or attempt.disqualified:
        return attempt.disqualified
    if attempt.warned_for is None and (stopped := diagnosis.by_rule(rules, None, capture.matched)):
        return stopped
    if code and (ruled := diagnosis.by_rule(rules, code, capture.matched)):
        return ruled
    if starved := _lack_of_memory(attempt, oom_kills, had_the_job_to_itself):
        return starved
    if code:
        return diagnosis.by_signature(code, capture.tail, bool(attempt.gpus), attempt.spec.flaky)
    if attempt.work.stage.patterns.done and not capture.is_done and attempt.rank == 0:
        return Diagnosis(Cause.TIMEOUT, "it exited 0 without printing its `done` line", resume=True)
    return None


def _after_warning(attempt: Attempt, reason: Diagnosis) -> Diagnosis:
    sent = attempt.save_signal
    assert sent is not None
    verdict, name = dataclasses.replace(reason, resume=True), sent.number.name[3:]
    if sent.told:
        return dataclasses.replace(verdict, why=f"{reason.why}; it was warned with {name}")
    if attempt.only_holds_the_node or (attempt.ended_at or 0) - sent.due_at < TIME_TO_BE_TOLD:
        return verdict
    why = f"{reason.why}; none of its processes handles {name}, so it got no warning"
    return dataclasses.replace(verdict, why=why, reason=Reason.UNHEARD)


def _lack_of_memory(attempt: Attempt, oom_kills: int, had_the_job_to_itself: bool) -> Diagnosis | None:
    tail, limit = attempt.capture.tail, attempt.work.size.mem
    if oom_kills > attempt.usage.oom_kills_before and (
        attempt.code == SIGKILLED or had_the_job_to_itself or diagnosis.shows_killed_child(tail)
    ):
        return Diagnosis(Cause.OOM, "the kernel killed one of its processes for lack of memory")
    if scheduler := attempt.capture.oom_killer:
        return Diagnosis(Cause.OOM, f"{scheduler} killed one of its steps for lack of memory")
    # This peak may be the kernel's, which counts mapped files, so an ordinary failure is not put down to it.
    if attempt.code == SIGKILLED and limit and attempt.usage.peak_mb > limit:
        return over_memory(attempt.usage.peak_mb, limit)
    return None


def over_memory(used: float, limit: int) -> Diagnosis:
    return Diagnosis(Cause.OOM, f"it used {megabytes(used)} of memory, and `mem` is {megabytes(limit)}")


def time_of_day(clock: Clock) -> float:
    """In whole milliseconds, which keeps the journal short."""
    return int(clock.time() * 1000) / 1000


def rounded(seconds: float) -> float:
    """Several times quicker than `round(seconds, 4)`, which goes by way of decimal text."""
    return round(seconds * _TICKS) / _TICKS


def success(attempt: Attempt, wall: float, log: LogPlace, findings: Findings | None) -> Success:
    wall, cpu = rounded(wall), rounded(attempt.usage.cpu)
    work, peak = attempt.work, round(attempt.usage.peak_mb) or None
    return Success(work.task, work.number, attempt.start_time, wall, cpu, peak, *log, findings, attempt.result)


def report(
    attempt: Attempt, verdict: Diagnosis | None, wall: float, log: LogPlace, findings: Findings | None
) -> Outcome:
    result = Outcome(
        verdict or Diagnosis(None),
        exit_code=attempt.code,
        started=attempt.start_time,
        wall=wall,
        cpu=attempt.usage.cpu,
        peak_mb=round(attempt.usage.peak_mb) or None,
        log=log,
        tail=last_lines(attempt.capture.tail),
        findings=findings or Findings(),
        raised=attempt.result if attempt.code else "",
    )
    if verdict is None or attempt.code == 0:
        result.success, result.printed_done = success(attempt, wall, log, findings), attempt.capture.is_done
    return result
