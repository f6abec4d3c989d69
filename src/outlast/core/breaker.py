"""Stops a stage that fails alike everywhere before it burns the allocation.

A sorted test matrix can begin with many honest failures, so before judging it samples tasks from across the stage.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ..base.records import Json
from .ledger import Ledger
from .placement import Lane
from .state import RUNNING, StageState

FAILURES_BEFORE_SAMPLING = 8
SAMPLE = 12
WORTH_SAVING = 8  # tasks that must be left beyond the sample


@dataclass
class _Streak:
    failure: Json
    tasks: set[int] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)
    sample: set[int] | None = None
    longest: float = 0
    broken: bool = False


class Breaker:
    def __init__(self, ledger: Ledger, record: Callable[[Json], None]) -> None:
        self._ledger = ledger
        self._record = record
        self._streaks: dict[StageState, _Streak] = {}

    def after_failure(self, failure: Json, lanes: Callable[[], list[Lane]]) -> None:
        task, plan = failure["task"], self._ledger.plan
        stage = self._ledger.stage_of[task]
        if stage.successes or plan.keep_going or self._ledger.setting(task, "allow_failure"):
            return
        if failure["budget"] not in ("retries", "infra_retries") or failure["cause"] == "node_lost":
            return
        streak = self._streaks.setdefault(stage, _Streak(failure))
        streak.broken |= failure["likeness"] != streak.failure["likeness"]
        if streak.broken:
            return
        streak.tasks.add(task)
        streak.nodes.add(failure["node"])
        streak.longest = max(streak.longest, failure["wall"])
        if streak.sample is None and len(streak.tasks) >= FAILURES_BEFORE_SAMPLING:
            own = [lane for lane in lanes() if lane.stage is stage]
            streak.broken = sum(len(lane.fresh) for lane in own) < SAMPLE + WORTH_SAVING
            streak.sample = set() if streak.broken else {task for lane in own for task in _sample_first(lane)}

    def holds(self, stage: StageState) -> bool:
        """Whether the sample has failed too, so that new tasks wait for those still running."""
        streak = self._streaks.get(stage)
        if streak is None or not streak.sample or streak.broken or stage.successes:
            return False
        return streak.sample <= streak.tasks

    def review(self, now: float, trials_are_open: bool) -> None:
        for stage, streak in self._streaks.items():
            if stage.halted or not self.holds(stage):
                continue
            if stage.counts[RUNNING]:
                assigned = self._ledger.assigned.items()
                starts = [held.started or now for task, held in assigned if self._ledger.stage_of[task] is stage]
                streak.broken = now - min(starts) > 3 * streak.longest + 5
            elif not trials_are_open:
                self._halt(stage, streak)

    def _halt(self, stage: StageState, streak: _Streak) -> None:
        said = "".join(streak.failure.get("tail", [])[-1:])
        why = (
            f"{stage.spec.name} is paused: all {len(streak.tasks)} tasks tried, from across the stage, failed alike on "
            f"{', '.join(sorted(streak.nodes)[:4])} ({streak.failure['why']}{': ' + said if said else ''}). "
            "Mend that and run again, or add --keep-going to run the rest anyway."
        )
        self._record({"t": "halted", "stage": stage.spec.name, "why": why})


def _sample_first(lane: Lane) -> list[int]:
    tasks = list(lane.fresh)
    # Steps of the golden ratio never fall in with the period of a matrix's inner axes, as even steps would.
    places = {int(len(tasks) * (0.999 + step * 0.618034) % len(tasks)) for step in range(SAMPLE if tasks else 0)}
    sample = [tasks[place] for place in sorted(places)]
    lane.fresh = deque(sample + [task for place, task in enumerate(tasks) if place not in places])
    return sample
