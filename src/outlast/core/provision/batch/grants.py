"""The time that each job was really given, which only the scheduler's queue tells for sure.

A job's own variables can hold the least time that it asked for, and a site may cut or extend a limit at any moment.
"""

from __future__ import annotations

from ....protocol.backend import QueueSeen
from ...decisions import Recorder, SendTimeLeft
from ...state.records import AgentState

SOONER_BY, LATER_BY = 3.0, 70.0  # worth telling an agent; a limit is rounded up to whole minutes


class Grants:
    """Tells an agent when its job ends, if that is not what it believes."""

    def __init__(self, out: Recorder) -> None:
        self._out, self._state = out, out.state
        self._ends: dict[str, float] = {}  # by job, at the last poll

    def is_known(self, agent: AgentState) -> bool:
        return agent.job in self._ends

    def seen(self, look: QueueSeen) -> None:
        now = self._out.now.wall
        self._ends = {key: now + job.seconds_left for key, job in look.jobs.items() if job.seconds_left}
        for agent in self._state.agents.values():
            self.tell(agent)

    def tell(self, agent: AgentState) -> None:
        granted, believed = self._ends.get(agent.job), agent.deadline
        if granted and believed and not believed - SOONER_BY < granted < believed + LATER_BY:
            agent.granted_until = granted
            self._out.issue(SendTimeLeft(agent, granted))
