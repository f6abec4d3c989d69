"""Looks at the queue ahead of the usual ones: soon after asking for a job, and until the scheduler has judged it."""

from __future__ import annotations

import math

from ....protocol.backend import CheckQueue, JobPhase, Obstacle, QueueSeen
from ...decisions import Recorder
from .job_watch import WHILE_WELL
from .ladder import LEAST_PATIENCE, Ladder

BETWEEN_LOOKS = 10.0  # at least, for news that is not pressing


class EarlyLooks:
    """Keeps one time at which to look. Waits double, so that a job that stays pending costs only a few calls."""

    def __init__(self, out: Recorder, ladder: Ladder) -> None:
        self._out, self._state, self._ladder = out, out.state, ladder
        self._due = math.inf
        self._polled_at = -math.inf

    def submitted(self, pool: str, once: bool) -> None:
        agents = [agent for agent in self._state.agents.values() if agent.pool == pool]
        has_idle_job = any(agent.up_at is not None and not agent.tasks for agent in agents)  # whose fate may turn on it
        due = self._out.now.steady + (LEAST_PATIENCE if has_idle_job else self._ladder.patience(pool))
        is_any_at_work = any(agent.tasks for agent in self._state.agents.values())
        self._due = min(self._due, max(due, self._polled_at + BETWEEN_LOOKS) if once and is_any_at_work else due)

    def at_once(self) -> None:
        """Look after the shortest wait, however recent the last poll was."""
        self._due = min(self._due, self._out.now.steady + LEAST_PATIENCE)

    def soon(self) -> None:
        """Look as soon as the last poll is old enough."""
        self._due = min(self._due, self._polled_at + BETWEEN_LOOKS)

    def seen(self, look: QueueSeen) -> None:
        now, ages = self._out.now, []
        self._polled_at, self._due = now.steady, math.inf
        for agent in self._state.agents.values():
            status = look.jobs.get(agent.job)
            if agent.heard_at is not None or agent.job in self._ladder.stuck:
                continue
            if status is None or (status.phase is JobPhase.PENDING and status.obstacle not in (None, Obstacle.JOBS)):
                ages.append(now.wall - agent.ordered_at)
        if ages and min(ages) < WHILE_WELL:
            self._due = now.steady + max(min(ages), LEAST_PATIENCE)

    def watch(self) -> None:
        if self._out.now.steady >= self._due:
            self._due = math.inf
            self._out.tell_backend(CheckQueue())
