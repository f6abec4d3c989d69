"""Stages that must not start before some time of day."""

from __future__ import annotations

from ...base.text import duration
from ...protocol.plan import Plan
from ..decisions import Recorder
from ..state.records import StageState
from .placement import Placement


class StartTimes:
    """Keeps each stage's `is_early` up to date. No job is asked for such a stage, and none of its tasks is placed."""

    def __init__(self, out: Recorder, placement: Placement) -> None:
        self._out, self._state, self._placement = out, out.state, placement
        self._plan: Plan | None = None
        self._early: list[StageState] = []

    def review(self) -> None:
        if self._plan is not self._state.plan:
            self._plan = self._state.plan
            self._early = [stage for stage in self._state.stages.values() if stage.spec.not_before or stage.is_early]
        if not self._early:
            return
        for stage in self._early:
            stage.is_early = self._seconds_left(stage) > 0
            if not stage.is_early:
                self._placement.wake(self._state.agents.values())
        self._early = [stage for stage in self._early if stage.is_early]

    def waiting_for(self, only: StageState | None = None) -> list[str]:
        """For `status`."""
        stages = (stage for stage in self._early if only in (None, stage))
        return [f"the --begin of {each.spec.name}, in {duration(self._seconds_left(each))}" for each in stages]

    def _seconds_left(self, stage: StageState) -> float:
        return (stage.spec.not_before or 0) - self._out.now.wall
