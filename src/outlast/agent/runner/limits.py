"""Time, stall and memory limits, and rules that stop a task on sight."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import signal
import time

from ...base.io.records import replace_file
from ...base.text import duration, megabytes, printable
from ...protocol.causes import Cause
from ...protocol.outcomes import Diagnosis
from ...rundir.paths import AgentFolder
from ..attempts import trees
from ..attempts.attempt import ABANDON_AFTER, Attempt
from ..helpers import Call, Helpers, Routine
from ..node import memory
from ..signatures import HANGS_AFTER
from . import diagnosis
from .outcome import over_memory

SILENCE_AFTER_WATCHDOG = 5.0
NODE_MEMORY_SHARE = 0.95  # beyond this, Slurm or the kernel would soon choose for us
AMPLE_MEMORY_SHARE = 0.85
_PEAK_GROWTH, _PEAK_SLACK_MB = 1.1, 32  # beyond the peak so far, a rough figure is worth measuring properly
_MOST_STACKS, _STACK_SECONDS = 8, 5.0
_MOST_PROCESSES = 12  # in the journal; the report has all


class Limits:
    """Ends, or warns, an attempt that has passed a limit of its own."""

    def __init__(self, folder: AgentFolder, helpers: Helpers, node_mem: int) -> None:
        self._folder = folder
        self._helpers = helpers
        self._node_mem = node_mem

    @staticmethod
    def is_due(attempt: Attempt, now: float) -> bool:
        """Whether `enforce` has something to do, and so needs a fresh look at the processes."""
        if attempt.kill_at is not None:
            return True
        ruled = attempt.capture.matched and diagnosis.by_rule(attempt.spec.rules, None, attempt.capture)
        return bool(ruled or _passed_time(attempt, now) or _hang(attempt, now))

    def enforce(self, attempt: Attempt, now: float) -> None:
        if attempt.kill_at is not None and now >= attempt.kill_at:
            attempt.signal(signal.SIGKILL)
            if now > attempt.kill_at + ABANDON_AFTER and (attempt.tree or attempt.living):
                attempt.abandon(now)
        if attempt.verdict or attempt.ended_at is not None:
            return
        if attempt.warned:
            attempt.deliver_warning(now)
            return
        if ruled := diagnosis.by_rule(attempt.spec.rules, None, attempt.capture):
            attempt.stop(ruled, now)
        elif limit := _passed_time(attempt, now):
            _time_out(attempt, limit, now)
        elif (hang := _hang(attempt, now)) and not attempt.is_being_examined:
            attempt.is_being_examined = True
            self._helpers.start(self._examine(attempt, hang))

    def enforce_memory(self, attempts: list[Attempt], now: float) -> float:
        """Kill what is over its limit. Returns the MB left over for idle workers, which may be below 0."""
        used = {}
        for attempt in attempts:
            limit = attempt.work.size.mem
            used[attempt], mapped = memory.measure(attempt.tree)
            attempt.mapped_mb = max(attempt.mapped_mb, mapped)
            new_peak = attempt.peak_mb * _PEAK_GROWTH + _PEAK_SLACK_MB
            if len(attempt.tree) > 1 and used[attempt] > min(limit or self._node_mem, new_peak):
                used[attempt] = memory.held_once_mb(attempt.tree)
            attempt.peak_mb = max(attempt.peak_mb, used[attempt])
            if limit and used[attempt] > limit:
                _kill(attempt, over_memory(used.pop(attempt), limit), now)
        unlimited = [attempt for attempt in used if attempt.work.size.mem is None]
        if unlimited and sum(used.values()) > self._node_mem * NODE_MEMORY_SHARE:
            largest = max(unlimited, key=used.__getitem__)
            why = (
                f"it used {megabytes(used[largest])} of memory, the most of the tasks that had filled "
                f"the {megabytes(self._node_mem)} they share. Give the stage a `mem`"
            )
            _kill(largest, Diagnosis(Cause.OOM, why), now)
        return self._node_mem * AMPLE_MEMORY_SHARE - sum(used.values())

    def _examine(self, attempt: Attempt, verdict: Diagnosis) -> Routine:
        """Save what helps to understand a hang, then end it."""
        processes = [printable(line) for line in trees.describe(attempt.tree)]
        report = ["Processes:", *processes]
        pythons = [process for process in attempt.tree if b"python" in _executable(process.pid)]
        if shutil.which("py-spy"):
            for process in pythons[:_MOST_STACKS]:
                answer = yield Call(["py-spy", "dump", "--nonblocking", "--pid", str(process.pid)], _STACK_SECONDS)
                report += ["", answer.output.rstrip()]
        with contextlib.suppress(OSError):
            replace_file(self._folder.hang_report(attempt.name), "\n".join([*report, ""]).encode(errors="replace"))
        attempt.stop(dataclasses.replace(verdict, processes=processes[:_MOST_PROCESSES]), time.monotonic())


def _executable(pid: int) -> bytes:
    try:
        return os.readlink(b"/proc/%d/exe" % pid)
    except OSError:
        return b""


def _kill(attempt: Attempt, verdict: Diagnosis, now: float) -> None:
    attempt.stop(verdict, now)
    attempt.signal(signal.SIGKILL)


def _passed_time(attempt: Attempt, now: float) -> float | None:
    """Its `time`, once that is up, or so near that it must start to save its state."""
    limit, checkpoint = attempt.work.size.time, attempt.spec.checkpoint
    if limit is None or (attempt.only_holds_the_node and not checkpoint):
        return None
    return limit if now - attempt.began >= limit - (checkpoint["grace"] if checkpoint else 0) else None


def _time_out(attempt: Attempt, limit: float, now: float) -> None:
    if checkpoint := attempt.spec.checkpoint:
        warning = Diagnosis(Cause.TIMEOUT, f"its `time` of {duration(limit)} was ending")
        attempt.warn(warning, checkpoint["signal"], now, attempt.began + limit - now)
    else:
        attempt.stop(Diagnosis(Cause.TIMEOUT, f"it reached its `time` of {duration(limit)}"), now)


def _hang(attempt: Attempt, now: float) -> Diagnosis | None:
    stall, capture = attempt.spec.stall, attempt.capture
    if capture.announced_hang and now - capture.output_at > SILENCE_AFTER_WATCHDOG:
        return Diagnosis(Cause.TRANSIENT, "it went silent after an NCCL timeout", line=HANGS_AFTER.decode())
    # In most trainers only the first rank prints.
    if stall and attempt.rank == 0 and now - capture.progress_at > stall["after"]:
        what = f"no line matching /{stall['progress']}/" if stall.get("progress") else "nothing"
        return Diagnosis(Cause.HANG, f"it printed {what} for {duration(stall['after'])}")
    return None
