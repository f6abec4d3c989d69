"""Nodes that fail a health check, or on which agents end before they speak.

Such a node is unhealthy at once. It is quarantined only if it fails again after another node has passed. That pass
is the control: it shows that the check, or the start of an agent, can work at all.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...protocol import messages
from ...protocol.causes import HealthCheck, NodeState
from ..decisions import Recorder, SendMessage
from ..scheduling.topology import Topology
from ..state.records import AgentState
from .node_health import CHECK_FAILS, CHECK_PASSES, NodeHealth

GAP = 3.0  # between a failure and its control, and from that to the failure that quarantines
CONTROLS_ASKED = 2
KEEP_SECONDS, KEEP_FOR_CHECKS = 20.0, 3  # for which an unhealthy agent is kept, though that holds a job
SHORTEST_REST, LONGEST_REST = 3.0, 300.0  # before an unhealthy node that has no agent is tried again
# Without any control, a check that has never passed is more likely wrong than an outage.
NEVER_PASSED_SECONDS, NEVER_PASSED_ON_GPUS = 40.0, 10.0
_OF_GPUS = (HealthCheck.NVIDIA_SMI, HealthCheck.DCGM)


class _Pass(NamedTuple):
    """The latest time that a node passed its checks."""

    at: float
    has_gpus: bool


@dataclass
class _Failures:
    """The checks that one agent, or one node, has failed since it last passed."""

    check: HealthCheck
    why: str
    since: float
    failed_at: float
    count: int = 0  # of an agent, its checks; of a node, its agents that never started
    had_company: bool = False  # another node's agent started while one of its own failed to


class HealthChecks:
    """Moves a node's health by its checks. Only that is journalled: agents tell a new coordinator of theirs again."""

    def __init__(self, out: Recorder, topology: Topology, health: NodeHealth) -> None:
        self._out, self._state, self._topology, self._health = out, out.state, topology, health
        self._passes: dict[str, _Pass] = {}
        self._agents: dict[AgentState, _Failures] = {}
        self._nodes: dict[str, _Failures] = {}
        self._greeted_at = -math.inf  # by the time of day: any agent's hello
        self._asked_at = -math.inf

    @property
    def awaits_verdict(self) -> bool:
        """Whether a verdict on some unhealthy agent is due within seconds."""
        now, undecided = self._out.now.steady, self._undecided()
        return any(now - each.since < KEEP_SECONDS and self._control_at(each) > each.since for _, each in undecided)

    def is_under_observation(self, agent: AgentState) -> bool:
        failures = self._agents.get(agent)
        if failures is None or self._is_quarantined(agent.node):
            return False
        return self._out.now.steady - failures.since < KEEP_SECONDS or failures.count < KEEP_FOR_CHECKS

    def greeted(self, agent: AgentState) -> None:
        self._greeted_at = self._out.now.wall
        if agent.unhealthy is None:
            self.passed(agent)

    def passed(self, agent: AgentState) -> None:
        agent.unhealthy = None
        self._agents.pop(agent, None)
        if any(other.node == agent.node and not other.gone for other in self._agents):
            return
        self._passes[agent.node] = _Pass(self._out.now.steady, bool(agent.hello and agent.hello.gpus))
        self._nodes.pop(agent.node, None)
        self._health.move(agent.node, CHECK_PASSES, "it has passed its checks")

    def failed(self, agent: AgentState, message: messages.Unhealthy) -> None:
        agent.unhealthy, check = message, message.check or HealthCheck.SITE
        self._agents[agent] = self._one_more(self._agents.get(agent), check, message.why)
        self._agents[agent].count += 1
        self._node_failed(message.node, check, message.why)

    def false_start(self, agent: AgentState, node: str, why: str) -> None:
        """The control is an agent that started elsewhere, after the last false start here and before this job."""
        if self._state.plan.is_ad_hoc or len(self._topology.node_names) == 1 or self._is_quarantined(node):
            return
        if any(other.node == node and other.up_at is not None for other in self._state.agents.values()):
            return
        why, earlier = f"its agents end before they can work ({why})", self._nodes.get(node)
        ordered = self._out.now.steady - (self._out.now.wall - agent.ordered_at)
        if earlier and earlier.count and any(earlier.since < each.at <= ordered for each in self._passes.values()):
            self._health.quarantine(node, why, check=HealthCheck.START)
            return
        failures = self._node_failed(node, HealthCheck.START, why)
        failures.count += 1
        failures.had_company |= self._greeted_at >= agent.ordered_at
        if failures.count == 1:
            self._out.note(f"{node} is avoided for now: {why}.")

    def review(self) -> None:
        if self._agents:
            self._agents = {agent: each for agent, each in self._agents.items() if not agent.gone}
            self._compare_with_controls()
        for node in self._state.node_history.in_state(NodeState.UNHEALTHY):
            if node.name not in self._nodes:  # an earlier coordinator found it so
                self._nodes[node.name] = self._one_more(None, node.check or HealthCheck.SITE, node.why)
            self._follow_up(node.name, self._nodes[node.name])

    def at_the_end(self) -> None:
        """No job is left to try them with, so the agents that started at the same time have to do as a control."""
        for name, failures in self._nodes.items():
            if failures.count > 1 and failures.had_company and not self._state.node_history.node(name).attempts:
                self._health.quarantine(name, failures.why, check=failures.check, for_this_run=True)

    def _one_more(self, failures: _Failures | None, check: HealthCheck, why: str) -> _Failures:
        now = self._out.now.steady
        failures = failures or _Failures(check, why, now, now)
        failures.check, failures.why, failures.failed_at = check, why, now
        return failures

    def _node_failed(self, name: str, check: HealthCheck, why: str) -> _Failures:
        self._nodes[name] = self._one_more(self._nodes.get(name), check, why)
        self._passes.pop(name, None)
        self._health.move(name, CHECK_FAILS, why, check=check)
        return self._nodes[name]

    def _undecided(self) -> list[tuple[AgentState, _Failures]]:
        placed = ((agent, each) for agent, each in self._agents.items() if agent.node and not agent.gone)
        return [(agent, each) for agent, each in placed if not self._is_quarantined(agent.node)]

    def _compare_with_controls(self) -> None:
        now = self._out.now.steady
        may_ask = now - self._asked_at > GAP
        for agent, failures in self._undecided():
            controls, control_at = self._controls_for(agent.node, failures.check), self._control_at(failures)
            is_controlled = control_at > failures.since + (GAP if controls else 0)
            if is_controlled and failures.failed_at >= max(control_at, failures.since + GAP) + GAP:
                self._health.quarantine(agent.node, failures.why, check=failures.check)
            elif controls and may_ask and not is_controlled:
                self._asked_at, may_ask = now, False
                for control in controls[:CONTROLS_ASKED]:
                    self._out.issue(SendMessage(control, messages.CheckHealth()))

    def _controls_for(self, node: str, check: HealthCheck) -> list[AgentState]:
        """Healthy agents on other nodes that could run the same check. Those heard from last come first."""
        healthy = [
            agent
            for agent in self._state.agents.values()
            if agent.hello and (agent.hello.gpus or check not in _OF_GPUS)
            if agent.node != node and not (agent.unhealthy or agent.leaving)
        ]
        return sorted(healthy, key=lambda agent: -(agent.heard_at or 0))

    def _control_at(self, failures: _Failures) -> float:
        """The time of the first pass elsewhere that came well after these began, or else of the latest."""
        times = self._times_of_passes(failures.check)
        return min((at for at in times if at > failures.since + GAP), default=max(times, default=-math.inf))

    def _times_of_passes(self, check: HealthCheck) -> list[float]:
        return [each.at for each in self._passes.values() if each.has_gpus or check not in _OF_GPUS]

    def _follow_up(self, name: str, failures: _Failures) -> None:
        rest = min(max(SHORTEST_REST, failures.failed_at - failures.since), LONGEST_REST)
        has_an_agent = any(agent.unhealthy and agent.unhealthy.node == name for agent in self._agents)
        if failures.check is not HealthCheck.START and self._has_failed_everywhere_for_too_long(failures.check):
            self._health.quarantine(name, failures.why, check=failures.check, for_this_run=True)
        elif self._out.now.steady - failures.failed_at > rest and not has_an_agent:
            self._health.move(name, CHECK_PASSES, "it is tried again")

    def _has_failed_everywhere_for_too_long(self, check: HealthCheck) -> bool:
        passed_at = max(self._times_of_passes(check), default=-math.inf)
        since = min((each.since for each in self._nodes.values() if each.since > passed_at), default=math.inf)
        timeout = self._state.plan.site.outage
        if passed_at == -math.inf and not (self._state.node_history.attempts or self._state.assigned):
            timeout = min(timeout, NEVER_PASSED_ON_GPUS if check in _OF_GPUS else NEVER_PASSED_SECONDS)
        return self._out.now.steady - since > timeout

    def _is_quarantined(self, name: str) -> bool:
        return self._state.node_history.node(name).state is NodeState.QUARANTINED
