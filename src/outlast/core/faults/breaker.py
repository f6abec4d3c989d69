"""Stops a stage that fails alike everywhere before it burns the allocation.

A sorted test matrix can begin with many honest failures, so before judging it samples tasks from across the stage.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ...protocol.causes import Budget, Cause
from ...protocol.facts import AttemptFailed, StageHalted
from ..decisions import Recorder
from ..scheduling.ready import ReadyQueues
from ..state.records import RUNNING, StageState

FAILURES_BEFORE_SAMPLING = 8
SAMPLE = 12
WORTH_SAVING = 8  # tasks that must be left beyond the sample
OUTLIVES_BY, OUTLIVES_SECONDS = 3, 5.0  # a task that has run this much longer than any failure is not failing alike
NODES_NAMED = 4


@dataclass
class _Streak:
    """A stage's failures, while it has no success."""

    first: AttemptFailed
    tasks: set[int] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)
    sample: set[int] | None = None
    longest: float = 0
    broken: bool = False


class Breaker:
    """Halts a stage that has never succeeded, once a sample from across it has failed alike too."""

    def __init__(self, out: Recorder, queues: ReadyQueues) -> None:
        self._out, self._state = out, out.state
        self._queues = queues
        self._streaks: dict[StageState, _Streak] = {}

    def after_failure(self, failure: AttemptFailed) -> None:
        stage = self._state.stage_of[failure.task]
        if stage.successes or self._state.plan.keep_going or self._state.may_fail(failure.task):
            return
        is_paid = failure.decision.budget in (Budget.RETRIES, Budget.INFRA_RETRIES)
        if not is_paid or failure.outcome.cause is Cause.NODE_LOST:
            return
        streak = self._streaks.setdefault(stage, _Streak(failure))
        streak.broken |= failure.fingerprint != streak.first.fingerprint
        if streak.broken:
            return
        streak.tasks.add(failure.task)
        streak.nodes.add(failure.node)
        streak.longest = max(streak.longest, failure.outcome.wall)
        if streak.sample is None and len(streak.tasks) >= FAILURES_BEFORE_SAMPLING:
            streak.sample = self._put_sample_first(stage)
            streak.broken = not streak.sample

    def forget(self, stage: StageState) -> None:
        self._streaks.pop(stage, None)

    def holds(self, stage: StageState) -> bool:
        """Whether the sample has failed too, so that new tasks wait for those still running."""
        streak = self._streaks.get(stage)
        if streak is None or not streak.sample or streak.broken or stage.successes or stage.slump.is_held:
            return False
        return streak.sample <= streak.tasks

    def review(self, trials_are_open: bool) -> None:
        now = self._out.now.wall
        for stage, streak in self._streaks.items():
            if stage.halted or not self.holds(stage):
                continue
            if stage.counts[RUNNING]:
                assigned = self._state.assigned.items()
                starts = [held.started or now for task, held in assigned if self._state.stage_of[task] is stage]
                streak.broken = outlives(now - min(starts), streak.longest)
            elif not trials_are_open:
                self._halt(stage, streak)

    def _put_sample_first(self, stage: StageState) -> set[int]:
        """Empty if too little of the stage is left to be worth saving."""
        queues = [queue for queue in self._queues.active() if queue.stage is stage and queue.fresh_count]
        sample: set[int] = set()
        if sum(queue.fresh_count for queue in queues) < SAMPLE + WORTH_SAVING:
            return sample
        for queue in queues:
            sample.update(self._queues.put_sample_first(queue, SAMPLE))
        return sample

    def _halt(self, stage: StageState, streak: _Streak) -> None:
        evidence = evidence_of(streak.first)
        why = (
            f"{stage.spec.name} is paused: all {len(streak.tasks)} tasks tried, from across the stage, failed alike on "
            f"{', '.join(sorted(streak.nodes)[:NODES_NAMED])} ({evidence}). "
            "Mend that and run again, or add --keep-going to run the rest anyway."
        )
        self._out.record(StageHalted(stage.spec.name, why))


def outlives(age: float, longest_failure: float) -> bool:
    return age > OUTLIVES_BY * longest_failure + OUTLIVES_SECONDS


def evidence_of(failure: AttemptFailed) -> str:
    diagnosis = failure.outcome.diagnosis
    return ": ".join([diagnosis.why, *([diagnosis.line] if diagnosis.line else failure.outcome.tail[-1:])])
