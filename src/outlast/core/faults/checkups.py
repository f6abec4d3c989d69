"""Nodes that fail a check, or on which agents end before they speak.

Such a node is paused at once. It is set aside only if it fails again after another node has passed. That pass
is the control: it shows that the check, or the start of an agent, can work at all.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...protocol import facts, messages
from ...protocol.causes import HealthCheck, NodeState
from ..decisions import Recorder, SendMessage
from ..scheduling.topology import Topology
from ..state.records import AgentState
from .quarantine import Quarantine

GAP = 3.0  # between a failure and its control, and from that to the failure that convicts
CONTROLS_ASKED = 2
KEEP_SECONDS, KEEP_FOR_CHECKS = 20.0, 3  # for which an unfit agent is kept, though that holds a job
SHORTEST_REST, LONGEST_REST = 3.0, 300.0  # before a paused node that has no agent is tried again
# Without any control, a check that has never passed is more likely wrong than an outage.
NEVER_PASSED_SECONDS, NEVER_PASSED_ON_GPUS = 40.0, 10.0
_OF_GPUS = (HealthCheck.NVIDIA_SMI, HealthCheck.DCGM)


class _Pass(NamedTuple):
    """The latest time that a node passed its checks."""

    at: float
    has_gpus: bool


@dataclass
class _Illness:
    """One agent's failed checks, in a row."""

    since: float
    failed_at: float = 0
    failures: int = 0


@dataclass
class _Case:
    """A node's failures, since it last passed."""

    check: HealthCheck
    why: str
    since: float
    failed_at: float
    false_starts: int = 0
    had_company: bool = False  # another node's agent started while one of its own failed to


class Checkups:
    """Keeps nothing in the journal but its verdicts. Agents tell a new coordinator again if they are unfit."""

    def __init__(self, out: Recorder, topology: Topology, quarantine: Quarantine) -> None:
        self._out, self._state = out, out.state
        self._topology, self._quarantine = topology, quarantine
        self._passes: dict[str, _Pass] = {}
        self._ill: dict[AgentState, _Illness] = {}
        self._cases: dict[str, _Case] = {}
        self._greeted_at = -math.inf  # by the time of day: any agent's hello
        self._asked_at = -math.inf

    @property
    def awaits_verdict(self) -> bool:
        """Whether a verdict on some unfit agent is due within seconds."""
        return any(
            self._out.now.steady - illness.since < KEEP_SECONDS and self._control_at(agent) > illness.since
            for agent, illness in self._undecided()
        )

    def is_under_observation(self, agent: AgentState) -> bool:
        illness = self._ill.get(agent)
        if illness is None or self._is_set_aside(agent.node):
            return False
        return self._out.now.steady - illness.since < KEEP_SECONDS or illness.failures < KEEP_FOR_CHECKS

    def greeted(self, agent: AgentState) -> None:
        self._greeted_at = self._out.now.wall
        if agent.unfit is None:
            self.passed(agent)

    def passed(self, agent: AgentState) -> None:
        agent.unfit = None
        self._ill.pop(agent, None)
        if any(other.node == agent.node and not other.gone for other in self._ill):
            return
        self._passes[agent.node] = _Pass(self._out.now.steady, bool(agent.hello and agent.hello.gpus))
        self._cases.pop(agent.node, None)
        self._resume(agent.node, "it has passed its checks")

    def failed(self, agent: AgentState, unfit: messages.Unfit) -> None:
        now, check = self._out.now.steady, unfit.check or HealthCheck.SITE
        agent.unfit = unfit
        illness = self._ill.setdefault(agent, _Illness(now))
        illness.failed_at, illness.failures = now, illness.failures + 1
        self._open_case(unfit.node, check, unfit.why)

    def false_start(self, agent: AgentState, node: str, why: str) -> None:
        """The control is an agent that started elsewhere, after the last false start here and before this job."""
        if self._state.plan.is_errand or len(self._topology.node_names) == 1 or self._is_set_aside(node):
            return
        if any(other.node == node and other.up_at is not None for other in self._state.agents.values()):
            return
        why, earlier = f"its agents end before they can work ({why})", self._cases.get(node)
        ordered = self._out.now.steady - (self._out.now.wall - agent.ordered_at)
        if earlier and earlier.false_starts and self._has_any_passed(after=earlier.since, until=ordered):
            self._quarantine.set_aside(node, why, check=HealthCheck.START)
            return
        case = self._open_case(node, HealthCheck.START, why)
        case.false_starts += 1
        case.had_company |= self._greeted_at >= agent.ordered_at
        if case.false_starts == 1:
            self._out.note(f"{node} is avoided for now: {why}.")

    def review(self) -> None:
        if self._ill:
            self._ill = {agent: each for agent, each in self._ill.items() if not agent.gone}
            self._judge_the_ill()
        for node in self._state.node_stats.in_state(NodeState.PAUSED):
            if node.check:
                now = self._out.now.steady
                self._follow_up(node.name, self._cases.setdefault(node.name, _Case(node.check, node.why, now, now)))

    def last_call(self) -> None:
        """No job is left to try them with, so the agents that started at the same time have to do as a control."""
        for name, case in self._cases.items():
            if case.false_starts > 1 and case.had_company and not self._state.node_stats.node(name).attempts:
                self._quarantine.set_aside(name, case.why, check=case.check, for_this_run=True)

    def _open_case(self, name: str, check: HealthCheck, why: str) -> _Case:
        now = self._out.now
        case = self._cases.setdefault(name, _Case(check, why, now.steady, now.steady))
        case.check, case.why, case.failed_at = check, why, now.steady
        self._passes.pop(name, None)
        if self._state.node_stats.node(name).state is NodeState.HEALTHY:
            self._out.record(facts.NodeJudged(name, NodeState.PAUSED, why, now.wall, check=check))
        return case

    def _undecided(self) -> list[tuple[AgentState, _Illness]]:
        ill = self._ill.items()
        return [
            (agent, each) for agent, each in ill if agent.node and not (agent.gone or self._is_set_aside(agent.node))
        ]

    def _judge_the_ill(self) -> None:
        now, undecided = self._out.now.steady, self._undecided()
        may_ask = now - self._asked_at > GAP
        for agent, illness in undecided:
            assert agent.unfit is not None
            controls, control_at = self._controls_for(agent), self._control_at(agent)
            is_controlled = control_at > illness.since + (GAP if controls else 0)
            if is_controlled and illness.failed_at >= max(control_at, illness.since + GAP) + GAP:
                self._quarantine.set_aside(agent.node, agent.unfit.why, check=agent.unfit.check)
            elif controls and may_ask and not is_controlled:
                self._asked_at, may_ask = now, False
                for control in controls[:CONTROLS_ASKED]:
                    self._out.issue(SendMessage(control, messages.CheckHealth()))

    def _controls_for(self, ill: AgentState) -> list[AgentState]:
        """Fit agents on other nodes that could run the same check. Those heard from last come first."""
        needs_gpus = ill.unfit is not None and ill.unfit.check in _OF_GPUS
        fit = [
            agent
            for agent in self._state.agents.values()
            if agent.hello and agent.hello.edition and (agent.hello.gpus or not needs_gpus)
            if agent.node != ill.node and not (agent.unfit or agent.leaving)
        ]
        return sorted(fit, key=lambda agent: -(agent.heard_at or 0))

    def _control_at(self, ill: AgentState) -> float:
        """The time of the first pass elsewhere that came well after its failure, or else of the latest."""
        assert ill.unfit is not None
        times = self._times_of_passes(ill.unfit.check)
        return min((at for at in times if at > self._ill[ill].since + GAP), default=max(times, default=-math.inf))

    def _has_any_passed(self, after: float, until: float) -> bool:
        return any(after < each.at <= until for each in self._passes.values())

    def _times_of_passes(self, check: HealthCheck | None) -> list[float]:
        return [each.at for each in self._passes.values() if each.has_gpus or check not in _OF_GPUS]

    def _follow_up(self, name: str, case: _Case) -> None:
        now = self._out.now.steady
        has_rested = now - case.failed_at > min(max(SHORTEST_REST, case.failed_at - case.since), LONGEST_REST)
        if case.check is not HealthCheck.START and self._has_failed_everywhere_for_too_long(case):
            self._quarantine.set_aside(name, case.why, check=case.check, for_this_run=True)
        elif has_rested and not any(agent.unfit and agent.unfit.node == name for agent in self._ill):
            self._resume(name, "it is tried again")

    def _has_failed_everywhere_for_too_long(self, case: _Case) -> bool:
        passed_at = max(self._times_of_passes(case.check), default=-math.inf)
        since = min((each.since for each in self._cases.values() if each.since > passed_at), default=math.inf)
        patience = self._state.plan.site.outage
        if passed_at == -math.inf and not (self._state.node_stats.attempts or self._state.assigned):
            patience = min(patience, NEVER_PASSED_ON_GPUS if case.check in _OF_GPUS else NEVER_PASSED_SECONDS)
        return self._out.now.steady - since > patience

    def _resume(self, name: str, why: str) -> None:
        node = self._state.node_stats.node(name)
        if node.state is NodeState.PAUSED and node.check:
            self._out.record(facts.NodeJudged(name, NodeState.HEALTHY, why, self._out.now.wall))

    def _is_set_aside(self, name: str) -> bool:
        return self._state.node_stats.node(name).state is NodeState.SET_ASIDE
