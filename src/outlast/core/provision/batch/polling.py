"""When to poll the scheduler's queue: seldom as a rule, but soon after a submission, until the job has been judged."""

from __future__ import annotations

import math

from ....protocol.backend import CheckQueue, Obstacle, WatchQueue
from ....protocol.facts import JobOrdered
from ...decisions import Recorder
from . import tuning
from .allocation import Allocation


class PollSchedule:
    """Early polls come at doubling intervals, so that a job that stays pending costs only a few calls."""

    def __init__(self, out: Recorder) -> None:
        self._out = out
        self._interval: float | None = None
        self._due, self._polled_at = math.inf, -math.inf

    def every(self, seconds: float) -> None:
        if seconds != self._interval:
            self._interval = seconds
            self._out.tell_backend(WatchQueue(seconds))

    def submitted(self, order: JobOrdered) -> None:
        due = self._out.now.steady + tuning.STUCK_AFTER
        if order.once and any(agent.tasks for agent in self._out.state.agents.values()):
            due = max(due, self._polled_at + tuning.BETWEEN_EARLY_POLLS)
        self._due = min(self._due, due)

    def at_once(self) -> None:
        """After the shortest wait, however recent the last poll was."""
        self._due = min(self._due, self._out.now.steady + tuning.STUCK_AFTER)

    def soon(self) -> None:
        """As soon as the last poll is old enough."""
        self._due = min(self._due, self._polled_at + tuning.BETWEEN_EARLY_POLLS)

    def polled(self, allocations: list[Allocation]) -> None:
        now, ages = self._out.now, []
        self._polled_at, self._due = now.steady, math.inf
        for each in allocations:
            may_stick = each.status is None or (each.is_queued and each.status.obstacle not in (None, Obstacle.JOBS))
            if may_stick and each.is_silent and not (each.is_stuck or each.unusable):
                ages.append(now.wall - each.order.at)
        if ages and min(ages) < tuning.POLL_WHILE_WELL:
            self._due = now.steady + max(min(ages), tuning.STUCK_AFTER)

    def watch(self) -> None:
        if self._out.now.steady >= self._due:
            self._due = math.inf
            self._out.tell_backend(CheckQueue())
