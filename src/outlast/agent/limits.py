"""Time, stall and memory limits, and rules that stop a task on sight."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import time

from ..base.records import replace_file
from ..base.text import duration, megabytes, printable
from . import diagnosis, trees
from .attempt import Attempt
from .helpers import Call, Helpers, Routine
from .layout import AgentFolder
from .outcome import over_memory
from .signatures import HANGS_AFTER

SILENCE_AFTER_WATCHDOG = 5.0
NODE_MEMORY_SHARE = 0.95  # beyond this, Slurm or the kernel would soon choose for us


class Limits:
    def __init__(self, folder: AgentFolder, helpers: Helpers, node_mem: int) -> None:
        self._folder = folder
        self._helpers = helpers
        self._node_mem = node_mem

    @staticmethod
    def is_due(attempt: Attempt, now: float) -> bool:
        """Whether `enforce` has something to do, and so needs a fresh look at the processes."""
        if attempt.kill_at is not None:
            return True
        ruled = attempt.capture.matched and diagnosis.by_rule(attempt.spec["rules"], None, attempt.capture)
        return bool(ruled or _overran(attempt, now) or _hang(attempt, now))

    def enforce(self, attempt: Attempt, now: float) -> None:
        if attempt.kill_at is not None and now >= attempt.kill_at:
            attempt.signal(signal.SIGKILL)
        if attempt.verdict or not attempt.living:
            return
        if attempt.warning_is_owed:
            attempt.deliver_warning()
        if attempt.warned:
            return
        if ruled := diagnosis.by_rule(attempt.spec["rules"], None, attempt.capture):
            attempt.stop(ruled, now)
        elif _overran(attempt, now):
            limit = attempt.work.size["time"]
            verdict = {"cause": "timeout", "why": f"it reached its `time` of {duration(limit)}"}
            if attempt.spec["checkpoint"]:
                verdict["why"] = f"it was warned that its `time` of {duration(limit)} was ending"
                attempt.warn(verdict, now, attempt.began + limit - now)
            else:
                attempt.stop(verdict, now)
        elif (hang := _hang(attempt, now)) and not attempt.is_being_examined:
            attempt.is_being_examined = True
            self._helpers.start(self._examine(attempt, hang))

    def enforce_memory(self, attempts: list[Attempt], now: float) -> None:
        used = {}
        for attempt in attempts:
            limit = attempt.work.size.get("mem")
            used[attempt] = sum(process.rss_mb for process in attempt.tree)
            if len(attempt.tree) > 1 and used[attempt] > min(limit or self._node_mem, attempt.peak_mb * 1.1 + 32):
                used[attempt] = trees.shared_memory_mb(attempt.tree)
            attempt.peak_mb = max(attempt.peak_mb, used[attempt])
            if limit and used[attempt] > limit:
                _kill(attempt, over_memory(used.pop(attempt), limit), now)
        unlimited = [attempt for attempt in used if "mem" not in attempt.work.size]
        if unlimited and sum(used.values()) > self._node_mem * NODE_MEMORY_SHARE:
            largest = max(unlimited, key=used.__getitem__)
            why = (
                f"it used {megabytes(used[largest])} of memory, the most of the tasks that had filled "
                f"the {megabytes(self._node_mem)} they share. Give the stage a `mem`"
            )
            _kill(largest, {"cause": "oom", "why": why}, now)

    def _examine(self, attempt: Attempt, verdict: dict[str, str]) -> Routine:
        """Save what helps to understand a hang, then end it."""
        processes = [printable(line) for line in trees.describe(attempt.tree)]
        report = ["Processes:", *processes]
        pythons = [process for process in attempt.tree if b"python" in _executable(process.pid)]
        for process in pythons[:8] if shutil.which("py-spy") else ():
            answer = yield Call(["py-spy", "dump", "--nonblocking", "--pid", str(process.pid)], 5)
            report += ["", answer.output.rstrip()]
        with contextlib.suppress(OSError):
            replace_file(self._folder.hang_report(attempt.name), "\n".join([*report, ""]).encode(errors="replace"))
        attempt.stop({**verdict, "processes": processes[:12]}, time.monotonic())


def _executable(pid: int) -> bytes:
    try:
        return os.readlink(b"/proc/%d/exe" % pid)
    except OSError:
        return b""


def _kill(attempt: Attempt, verdict: dict[str, str], now: float) -> None:
    attempt.stop(verdict, now)
    attempt.signal(signal.SIGKILL)


def _overran(attempt: Attempt, now: float) -> bool:
    limit, checkpoint = attempt.work.size.get("time"), attempt.spec["checkpoint"]
    if limit is None or attempt.only_holds_the_node:
        return False
    return bool(now - attempt.began >= limit - (checkpoint["grace"] if checkpoint else 0))


def _hang(attempt: Attempt, now: float) -> dict[str, str] | None:
    stall, capture = attempt.spec["stall"], attempt.capture
    if capture.announced_hang and now - capture.output_at > SILENCE_AFTER_WATCHDOG:
        return {"cause": "transient", "why": "it went silent after an NCCL timeout", "line": HANGS_AFTER.decode()}
    # In most trainers only the first rank prints.
    if stall and attempt.rank == 0 and now - capture.progress_at > stall["after"]:
        what = f"no line matching /{stall['progress']}/" if stall.get("progress") else "nothing"
        return {"cause": "hang", "why": f"it printed {what} for {duration(stall['after'])}"}
    return None
