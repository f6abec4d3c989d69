"""What obtaining agents has in common on every kind of site."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...protocol.backend import Observation, ShutDown, ShutDownDone
from ...protocol.causes import Cause, Reason
from ...protocol.messages import Departure
from ..decisions import GiveUp, Recorder
from ..execution.fleet import Fleet
from ..scheduling.placement import Placement
from ..scheduling.ready import ReadyQueue, ReadyQueues
from ..state.records import AgentState

SHARE_ROUNDING = 1e-6  # shares of a node add up to just under or over a whole
MAX_FALSE_STARTS = 5
FALSE_START_SECONDS, YOUNG_RUN = 30.0, 300.0  # that they must go on for, in a run so young that nothing has worked yet
BEATS_TO_STOP, LEAST_TO_STOP = 4, 5.0  # the silence after which an ending run stops waiting for an agent
_SHARE_THE_FOLDER = (
    "Run from a filesystem that the nodes share, or put the run folder on one with --dir. A site with `login` needs "
    "its `dir` on one."
)


class Parts(NamedTuple):
    """The parts of the core that a provisioner works with."""

    out: Recorder
    fleet: Fleet
    queues: ReadyQueues
    placement: Placement


class Provisioner:
    """Decides which agents to have, tells the backend, and reads its observations. This one orders none."""

    remedy = "Fix that and run again."  # for when no agent will start

    def __init__(self, parts: Parts) -> None:
        self._out, self._fleet, self._queues, self._placement = parts
        self._state = parts.out.state
        self._false_starts = 0  # in a row
        self._false_starts_since = 0.0
        self._has_worked = False
        self._last_false_start: tuple[AgentState, Departure] | None = None

    def take_charge(self) -> None:
        """Tell the backend of the agents that earlier coordinators ordered."""
        if self._state.edits:
            self.after_edit()

    def after_edit(self) -> None:
        """Drain the jobs beyond the site's `nodes`, which the edit may have changed. Those that do most stay."""
        state, room = self._state, self._state.plan.site.nodes or math.inf
        for agents in sorted(state.agents_by_job().values(), key=_worth, reverse=True):
            share = state.jobs[agents[0].job].order.share * len(agents)
            is_beyond = share > room + SHARE_ROUNDING
            room -= 0 if is_beyond else share
            for agent in agents:
                agent.is_draining = is_beyond
        self._placement.wake(state.agents.values())

    def observe(self, observation: Observation) -> None:
        """Act on the backend's news."""

    def watch(self) -> None:
        """Called at every step, also before the stages are listed and after the end."""

    def review(self) -> None:
        """Order and dismiss agents, by the work that there is."""

    def may_start(self) -> bool:
        """Whether tasks may be handed out yet."""
        return True

    def agent_arrived(self, agent: AgentState) -> None:
        """It has said hello."""

    def agent_left(self, agent: AgentState, departure: Departure) -> None:
        if departure.cause is Cause.NOT_STARTED or departure.reason is Reason.CRASHED:
            if not self._false_starts:
                self._false_starts_since = self._out.now.steady
            self._false_starts += 1
            self._last_false_start = agent, departure
        elif agent.up_at is not None:
            self._false_starts, self._has_worked = 0, True

    def gives_up(self) -> bool:
        """Have the run refused, if agents keep ending before they can work."""
        if (latest := self._repeated_false_start()) is None:
            return False
        patience = self._state.plan.site.outage
        has_worked = self._has_worked or self._state.node_history.attempts
        if not has_worked and self._out.now.wall - self._state.began < YOUNG_RUN:
            patience = 0 if self._state.plan.is_ad_hoc else min(patience, FALSE_START_SECONDS)
        if self._out.now.steady - self._false_starts_since < patience:
            return False
        agent, departure = latest
        problem = (
            f"{self._false_starts} times in a row a node ended before it could start any work. "
            f"The last time, {departure.why}."
        )
        remedy = _SHARE_THE_FOLDER if departure.reason is Reason.FOLDER_UNSEEN else self.remedy
        self._out.issue(GiveUp(problem, agent, remedy))
        return True

    def is_suspended(self, agent: AgentState) -> bool:
        """Whether the site has stopped it for now, which excuses its silence."""
        return False

    def is_out_of_reach(self, agent: AgentState) -> bool:
        """Whether an ending run should stop waiting for it."""
        return (self._fleet.silence(agent) or 0) > max(BEATS_TO_STOP * self._state.plan.site.beat, LEAST_TO_STOP)

    def shut_down(self) -> bool:
        """Once every agent has gone. Whether the backend was asked to clear up, and so will answer."""
        self._out.tell_backend(ShutDown())
        return True

    def leftovers(self) -> ShutDownDone:
        """What the core itself knows may be left, once the backend has answered."""
        return ShutDownDone()

    def waiting_for(self) -> list[str]:
        """For `status`: what keeps the run from having the agents that it wants."""
        if (latest := self._repeated_false_start()) is None:
            return []
        _, departure = latest
        return [f"an agent to start, which has failed {self._false_starts} times ({departure.why})"]

    def waits_of(self, queue: ReadyQueue) -> list[str]:
        """The part of `waiting_for` that holds up these tasks."""
        return self.waiting_for()

    def _repeated_false_start(self) -> tuple[AgentState, Departure] | None:
        """The latest false start, if there have been too many in a row and no agent is up."""
        if self._false_starts < MAX_FALSE_STARTS:
            return None
        if any(agent.up_at is not None for agent in self._state.agents.values()):
            return None
        return self._last_false_start


def _worth(agents: list[AgentState]) -> tuple[int, bool, float]:
    return sum(len(agent.tasks) for agent in agents), agents[0].up_at is not None, -agents[0].ordered_at
