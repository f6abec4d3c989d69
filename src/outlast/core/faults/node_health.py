"""A node's health, as a state machine. Every change of a node's state goes through `NodeHealth.move`."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...protocol import facts, messages
from ...protocol.causes import HealthCheck, NodeState
from ..decisions import Recorder, SendMessage
from ..scheduling.topology import Topology
from ..state.node_history import FailureRecord, NodeRecord
from ..state.records import FAILED, AgentState
from .evidence import succeeds_elsewhere


class Transition(NamedTuple):
    """It does nothing to a node in any other state than its `sources`."""

    sources: set[NodeState]
    target: NodeState


_AT_WORK = {NodeState.HEALTHY, NodeState.PROBATION}
TASKS_FAIL = Transition(_AT_WORK, NodeState.SUSPECT)
CLEARED = Transition({NodeState.SUSPECT}, NodeState.HEALTHY)
TASKS_SUCCEED_ELSEWHERE = Transition({NodeState.SUSPECT}, NodeState.PROBATION)
TASK_SUCCEEDS = Transition({NodeState.PROBATION}, NodeState.HEALTHY)
CHECK_FAILS = Transition(_AT_WORK, NodeState.UNHEALTHY)
CHECK_PASSES = Transition({NodeState.UNHEALTHY}, NodeState.HEALTHY)
PROVEN_BAD = Transition(set(NodeState) - {NodeState.QUARANTINED}, NodeState.QUARANTINED)
FORGIVEN = Transition(set(NodeState), NodeState.HEALTHY)


class NodeHealth:
    """Moves nodes between states, quarantines GPUs, and refunds the attempts that a bad one has cost."""

    def __init__(self, out: Recorder, topology: Topology) -> None:
        self._out, self._state, self._topology = out, out.state, topology

    def move(self, name: str, transition: Transition, why: str, **details: Any) -> bool:
        """Returns whether the transition applies. `details` are more fields of the fact."""
        if self._state.node_history.node(name).state not in transition.sources:
            return False
        self._out.record(facts.NodeStateChanged(name, transition.target, why, self._out.now.wall, **details))
        return True

    def quarantine(
        self,
        name: str,
        why: str,
        victims: list[FailureRecord] | None = None,
        check: HealthCheck | None = None,
        for_this_run: bool = False,
    ) -> None:
        if self.move(name, PROVEN_BAD, why, for_this_run=for_this_run):
            self._out.record(facts.Noted(f"{name} is quarantined: {why}.", check))
            node = self._state.node_history.node(name)
            latest = [each for each in node.failures if each.position >= node.last_success]
            self._refund(node, (victims or []) + latest)

    def quarantine_gpu(self, name: str, gpu: str, why: str, check: HealthCheck | None = None) -> None:
        nodes = self._state.node_history
        if not nodes.is_sick(name, [gpu]):
            node = nodes.node(name)
            self._refund(node, [record for record in node.failures if gpu in record.gpus])
            self._out.record(facts.GpuQuarantined(name, gpu, why, self._out.now.wall))
            self._out.record(facts.Noted(f"GPU {gpu} of {name} is quarantined: {why}.", check))
            is_wholly_sick = len(nodes.sick_gpus[name]) >= self._topology.gpus_on(name) > 1
            if is_wholly_sick and len(self._topology.node_names) > 1:
                self.quarantine(name, f"all of its GPUs are faulty. GPU {gpu}: {why}")
        self._tell_agents_on(name)

    def avoid(self, name: str, why: str, is_recalled: bool) -> None:
        """On the word of the user, or with `is_recalled` of an earlier run."""
        self.move(name, PROVEN_BAD, why, remembered=True)
        if is_recalled:
            self._out.note(f"{name} is left out: {why}. `outlast nodes --forgive {name}` lets it back in.")

    def forgive(self, name: str) -> None:
        self.move(name, FORGIVEN, "forgiven", forgiven=True)
        self._tell_agents_on(name)

    def tell_of_gpus(self, agent: AgentState) -> None:
        if agent.hello and agent.hello.gpus:
            sick = sorted(self._state.node_history.sick_gpus.get(agent.node, ()))
            self._out.issue(SendMessage(agent, messages.AvoidGpus(sick)))

    def refund(self, name: str, tasks: list[int]) -> None:
        """These tasks' failures on the node were its fault."""
        reopened = [task for task in tasks if self._state.status[task] == FAILED and self._state.may_run(task)]
        if tasks:
            self._out.record(facts.AttemptsRefunded(name, tasks, reopened))

    def _refund(self, node: NodeRecord, records: list[FailureRecord]) -> None:
        """A task that has since failed on a good node has had the attempt that it was owed."""
        owed = (each.task for each in records if succeeds_elsewhere(self._state.node_history, each) is not False)
        self.refund(node.name, list(dict.fromkeys(owed)))

    def _tell_agents_on(self, name: str) -> None:
        for agent in self._state.agents.values():
            if agent.node == name:
                self.tell_of_gpus(agent)
