"""Keeps each attempt's list of processes up to date, and its memory within bounds."""

from __future__ import annotations

import signal
import time

from ...base.process.ownership import Child
from ...base.text import megabytes
from ...protocol.causes import Cause
from ...protocol.outcomes import Diagnosis
from ...protocol.programs import CANCELS_ITS_TASK
from ..attempts.attempt import Attempt
from ..attempts.trees import Trees
from ..node import cgroups, memory
from ..schedulers.registry import STEP_COMMANDS
from .outcome import over_memory
from .parts import AgentParts

SCAN_QUICKEST, SCAN_SLOWEST, SCAN_SHARE = 0.2, 5.0, 0.005  # seconds between scans, and their share of a core
NODE_MEMORY_SHARE = 0.95  # beyond this, Slurm or the kernel would soon choose for us
AMPLE_MEMORY_SHARE = 0.85
_PEAK_GROWTH, _PEAK_SLACK_MB = 1.1, 32  # beyond the peak so far, a rough figure is worth measuring properly


class ProcessMonitor:
    """A scan reads every process of ours, so it is done now and then, and not for each attempt that ends."""

    def __init__(self, parts: AgentParts, attempts: dict[int, Attempt]) -> None:
        self._parts, self._attempts = parts, attempts
        self._trees = Trees(parts.environment.mark, parts.job)
        self._oom = cgroups.OomCounter()
        self.oom_kills = self._oom.read()
        self.next_scan = 0.0

    def scan(self, now: float) -> None:
        """Find each attempt's processes afresh, kill those that are nobody's, and enforce the limits on memory."""
        before, attempts = time.thread_time(), list(self._attempts.values())
        found = self._trees.scan(self._leaders(attempts))
        self._parts.warm_slots.take_trees(found)
        for attempt in attempts:
            tree = attempt.processes.tree = found.get(attempt.processes.owner, [])
            if self._parts.job.result_delay and any(process.name in STEP_COMMANDS for process in tree):
                attempt.processes.has_had_steps = True
            if any(process.name == CANCELS_ITS_TASK for process in tree):
                # Even if it has exited 0.
                attempt.disqualified = Diagnosis(Cause.ERROR, "it ran `scancel` on its own job")
                attempt.stop(attempt.disqualified, now)
        spare_mb = self._enforce_memory([attempt for attempt in attempts if not attempt.has_ended], now)
        self._parts.warm_slots.review_memory(spare_mb, now)
        self.next_scan = now + min(max(SCAN_QUICKEST, (time.thread_time() - before) / SCAN_SHARE), SCAN_SLOWEST)

    def find_remains(self, ended: list[Attempt], now: float) -> None:
        """Bring the trees of these attempts up to date. Most leave nothing, and that is quick to see."""
        self.oom_kills = self._oom.read()
        has_steps = self._parts.job.step_daemon and any(each.may_have_steps or each.work.extras.gang for each in ended)
        running = [attempt for attempt in self._attempts.values() if not attempt.has_ended]
        if has_steps or self._trees.has_strays(self._leaders(running)):
            self.scan(now)
        else:
            for attempt in ended:
                attempt.processes.tree = []

    def _leaders(self, attempts: list[Attempt]) -> dict[str, list[Child]]:
        parts = self._parts
        helpers = [*parts.helpers.running, *parts.logs.matchers.children]
        own = {attempt.processes.owner: attempt.processes.leaders for attempt in attempts}
        return {**own, **parts.warm_slots.leaders(), "helper": helpers}

    def _enforce_memory(self, attempts: list[Attempt], now: float) -> float:
        """Kill what is over its limit. Returns the MB left over for idle workers, which may be below 0."""
        used, node_mem = {}, self._parts.share.mem
        for attempt in attempts:
            limit, tree, usage = attempt.work.size.mem, attempt.all_processes, attempt.usage
            used[attempt], mapped = memory.measure(tree)
            usage.mapped_mb = max(usage.mapped_mb, mapped)
            new_peak = usage.peak_mb * _PEAK_GROWTH + _PEAK_SLACK_MB
            if len(tree) > 1 and used[attempt] > min(limit or node_mem, new_peak):
                used[attempt] = memory.held_once_mb(tree)
            usage.peak_mb = max(usage.peak_mb, used[attempt])
            if limit and used[attempt] > limit:
                _kill(attempt, over_memory(used.pop(attempt), limit), now)
        unlimited = [attempt for attempt in used if attempt.work.size.mem is None]
        in_all = sum({attempt.slot.port: amount for attempt, amount in used.items()}.values())  # shards may share one
        if unlimited and in_all > node_mem * NODE_MEMORY_SHARE:
            largest = max(unlimited, key=used.__getitem__)
            why = (
                f"the tasks on its node had filled the {megabytes(node_mem)} of memory that they share, "
                f"and it used the most, {megabytes(used[largest])}. Give the stage a `mem`"
            )
            _kill(largest, Diagnosis(Cause.OOM, why), now)
        return node_mem * AMPLE_MEMORY_SHARE - in_all


def _kill(attempt: Attempt, verdict: Diagnosis, now: float) -> None:
    attempt.stop(verdict, now)
    attempt.processes.signal(signal.SIGKILL)
