"""Coming down to a limit on nodes that an edit has lowered."""

from __future__ import annotations

from ..state.records import AgentState
from .batch.sizing import SHARE_ROUNDING
from .provisioner import Parts


class Surplus:
    """Jobs beyond the site's `nodes` get no more work, and go when they have none. Those that do most stay."""

    def __init__(self, parts: Parts) -> None:
        self._state, self._fleet, self._placement = parts.out.state, parts.fleet, parts.placement
        self._polled_at = 0  # the count of edits
        self._leaving: list[AgentState] = []

    def review(self) -> None:
        if self._state.edits != self._polled_at:
            self._polled_at = self._state.edits
            self._choose()
        self._leaving = [agent for agent in self._leaving if not agent.gone]
        busy = {agent.job for agent in self._leaving if agent.tasks}
        for agent in self._leaving:
            if agent.job not in busy:
                self._fleet.dismiss(agent, "the site's `nodes` was lowered")

    def _choose(self) -> None:
        state = self._state
        for agent in self._leaving:
            agent.is_retiring = False
        self._placement.wake(self._leaving)
        self._leaving, room = [], state.plan.site.nodes
        if room is None:
            return
        taken = 0.0
        for agents in sorted(state.agents_by_job().values(), key=_worth, reverse=True):
            share = state.jobs[agents[0].job].order.share * len(agents)
            if taken + share > room + SHARE_ROUNDING:
                self._leaving += agents
            else:
                taken += share
        for agent in self._leaving:
            agent.is_retiring = True


def _worth(agents: list[AgentState]) -> tuple[int, bool, float]:
    return sum(len(agent.tasks) for agent in agents), agents[0].up_at is not None, -agents[0].ordered_at
