"""Setting a node or a GPU aside, and making good what it has cost."""

from __future__ import annotations

from ...protocol import facts, messages
from ...protocol.causes import HealthCheck, NodeState
from ..decisions import Recorder, SendMessage
from ..scheduling.topology import Topology
from ..state.node_history import NodeRecord, Strike
from ..state.records import FAILED, AgentState


class Quarantine:
    """Carries out the verdicts of `Blame`, of `Checkups` and of the user."""

    def __init__(self, out: Recorder, topology: Topology) -> None:
        self._out, self._state, self._topology = out, out.state, topology

    def set_aside(
        self,
        name: str,
        why: str,
        victims: list[Strike] | None = None,
        check: HealthCheck | None = None,
        for_this_run: bool = False,
    ) -> None:
        node = self._state.node_stats.node(name)
        if node.state is NodeState.SET_ASIDE:
            return
        now = self._out.now.wall
        self._out.record(facts.NodeJudged(name, NodeState.SET_ASIDE, why, now, for_this_run=for_this_run))
        self._out.record(facts.Noted(f"{name} is set aside: {why}.", check))
        self.refund(node, [*(victims or ()), *(each for each in node.strikes if each.position >= node.last_success)])

    def set_gpu_aside(self, name: str, gpu: str, why: str, check: HealthCheck | None = None) -> None:
        stats = self._state.node_stats
        if not stats.is_sick(name, [gpu]):
            node = stats.node(name)
            self.refund(node, [strike for strike in node.strikes if gpu in strike.gpus])
            self._out.record(facts.GpuSetAside(name, gpu, why, self._out.now.wall))
            self._out.record(facts.Noted(f"GPU {gpu} of {name} is set aside: {why}.", check))
            is_wholly_sick = len(stats.sick_gpus[name]) >= self._topology.gpus_on(name) > 1
            if is_wholly_sick and len(self._topology.node_names) > 1:
                self.set_aside(name, f"all of its GPUs are sick. GPU {gpu}: {why}")
        self._tell_agents_on(name)

    def avoid(self, name: str, why: str, is_recalled: bool) -> None:
        if self._state.node_stats.node(name).state is not NodeState.SET_ASIDE:
            self._out.record(facts.NodeJudged(name, NodeState.SET_ASIDE, why, self._out.now.wall, remembered=True))
        if is_recalled:
            self._out.note(f"{name} is left out: {why}. `outlast nodes --forgive {name}` lets it back in.")

    def forgive(self, name: str) -> None:
        self._out.record(facts.NodeJudged(name, NodeState.HEALTHY, "forgiven", self._out.now.wall, forgiven=True))
        self._tell_agents_on(name)

    def tell_of_gpus(self, agent: AgentState) -> None:
        if agent.hello and agent.hello.gpus:
            sick = sorted(self._state.node_stats.sick_gpus.get(agent.node, ()))
            self._out.issue(SendMessage(agent, messages.AvoidGpus(sick)))

    def refund(self, node: NodeRecord, strikes: list[Strike]) -> None:
        """One that has since failed on a good node has had the attempt that it was owed."""
        stats, state = self._state.node_stats, self._state
        victims = {strike.task: strike for strike in strikes if stats.elsewhere(strike) is not False}
        reopened = [task for task in victims if state.status[task] == FAILED and state.may_run(task)]
        if victims:
            self._out.record(facts.AttemptsRefunded(node.name, list(victims), reopened))

    def refund_latest(self, failure: facts.AttemptFailed) -> None:
        """For one on a node or a GPU that was set aside while it ran."""
        is_given_up = self._state.status[failure.task] == FAILED and self._state.may_run(failure.task)
        self._out.record(facts.AttemptsRefunded(failure.node, [failure.task], [failure.task] if is_given_up else []))

    def _tell_agents_on(self, name: str) -> None:
        for agent in self._state.agents.values():
            if agent.node == name:
                self.tell_of_gpus(agent)
