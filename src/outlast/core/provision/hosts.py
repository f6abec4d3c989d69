"""Agents on fixed hosts: this machine, or the nodes of the user's own job."""

from __future__ import annotations

from ...base.backoff import exponential
from ...base.text import plural
from ...protocol.backend import AgentEnded, EndAgent, Observation, StartAgent, WatchAgent
from ...protocol.causes import Cause, EndKind, NodeState, Reason
from ...protocol.facts import JobOrdered
from ...protocol.messages import Departure
from ...protocol.resources import Capacity, Resources
from ..decisions import RunMustEnd
from ..scheduling.placement import END_MARGIN
from ..scheduling.topology import OwnJobTopology, Topology
from ..state.records import AgentState
from .provisioner import Parts, Provisioner

FIRST_REST, LONGEST_REST = 0.1, 60.0  # for a host whose agent never came up


class HostProvisioner(Provisioner):
    """Keeps one agent on each host, for as long as there is work for it."""

    def __init__(self, parts: Parts, topology: Topology) -> None:
        super().__init__(parts)
        self._topology = topology
        self._rest_until: dict[str, float] = {}
        self._failures: dict[str, int] = {}

    def take_charge(self) -> None:
        super().take_charge()
        for agent in self._state.agents.values():
            self._watch(agent)
        for agent in self._state.unconfirmed.values():
            if agent.gone and self._can_reach(agent.node):
                self._watch(agent)
                self._end(agent, agent.gone.departure)

    def observe(self, observation: Observation) -> None:
        if isinstance(observation, AgentEnded):
            self._vanished(self._state.agent(observation.agent))

    def review(self) -> None:
        state, site = self._state, self._state.plan.site
        taken = {agent.node for agent in state.agents.values()}
        self._dismiss_the_unwanted()
        for host in self._topology.node_names:
            is_resting = self._out.now.steady < self._rest_until.get(host, 0)
            if host in taken or host in state.node_history.out_of_service or is_resting:
                continue
            if site.nodes and len(state.agents) >= site.nodes:
                return
            if self._is_wanted(host) and self._is_free(host):
                name = self._fleet.new_token()
                self._fleet.order(JobOrdered(name, [name], Capacity(0, 0, 0), "", host, False, self._out.now.wall))
                self._out.tell_backend(StartAgent(name, host))

    def agent_arrived(self, agent: AgentState) -> None:
        self._watch(agent)

    def agent_left(self, agent: AgentState, departure: Departure) -> None:
        super().agent_left(agent, departure)
        has_worked = agent.up_at is not None and departure.reason is not Reason.CRASHED
        failures = self._failures[agent.node] = 0 if has_worked else self._failures.get(agent.node, 0) + 1
        rest = exponential(FIRST_REST, failures, LONGEST_REST) - FIRST_REST
        self._rest_until[agent.node] = self._out.now.steady + rest
        self._end(agent, departure)

    def _can_reach(self, host: str) -> bool:
        return True

    def _is_free(self, host: str) -> bool:
        """Whether an agent can be started there now."""
        return True

    def _is_wanted(self, host: str) -> bool:
        return any(queue.size.host in (None, host) for queue in self._queues.active())

    def _watch(self, agent: AgentState) -> None:
        process = agent.hello.process if agent.hello else None
        self._out.tell_backend(WatchAgent(agent.id, agent.node, agent.hello is not None, process))

    def _end(self, agent: AgentState, departure: Departure) -> None:
        is_lost = departure.cause is Cause.NODE_LOST
        self._out.tell_backend(EndAgent(agent.id, by_force=not agent.is_dead, is_lost=is_lost))

    def _dismiss_the_unwanted(self) -> None:
        quarantined = {node.name for node in self._state.node_history.in_state(NodeState.QUARANTINED)}
        for agent in list(self._state.agents.values()):
            says_so = agent.leaving is not None and agent.leaving.cause is Cause.NODE_FAULT
            if not agent.tasks and (agent.node in quarantined or says_so):
                self._fleet.dismiss(agent, "its node was quarantined")
            elif not agent.tasks and agent.is_draining:
                self._fleet.dismiss(agent, "the site's `nodes` was lowered")

    def _vanished(self, agent: AgentState) -> None:
        if agent.up_at is None:
            departure = Departure(Cause.NOT_STARTED, f"the agent on {agent.node} ended as it started")
        else:
            departure = agent.leaving or Departure(Cause.NODE_LOST, f"the agent on {agent.node} was killed")
        self._fleet.lose(agent, departure)
        self._fleet.confirm_dead(agent)


class OwnJobProvisioner(HostProvisioner):
    """Ends the run when the user's job cannot hold its tasks, or is out of time."""

    remedy = "Check that `srun hostname` works in this allocation."

    def __init__(self, parts: Parts, topology: OwnJobTopology) -> None:
        super().__init__(parts, topology)
        self._allocation = topology.allocation

    def review(self) -> None:
        job, cpus, ends_at = self._allocation
        if ends_at and self._out.now.wall > ends_at - END_MARGIN and not self._state.assigned:
            raise RunMustEnd(EndKind.STOPPED, f"Job {job} is out of time. Run again to resume.")
        for queue in self._queues.active():
            if not self._state.assigned and (why := self._topology.validate(queue.spec, queue.size)):
                raise RunMustEnd(EndKind.REFUSED, why)
            if self._state.assigned and queue.fresh_count and queue.room and self._is_full(queue.size):
                self._out.note(
                    f"Tasks wait for room, since this runs inside job {job} and uses only that job's "
                    f"{plural(sum(cpus.values()), 'CPU')}. To submit jobs of its own, give it any option for sbatch, "
                    "such as --partition, or use a site with `mode: pool`."
                )
        super().review()

    def _is_full(self, size: Resources) -> bool:
        agents = self._state.agents.values()
        return not any(agent.up_at is None or agent.free.slots(size) for agent in agents)
