"""Agents on hosts that can go out of reach, as over SSH."""

from __future__ import annotations

from dataclasses import dataclass

from ...base.text import duration, some_of
from ...protocol.backend import AgentEnded, AvoidHosts, HostDown, HostUp, Observation, ShutDownDone
from ...protocol.causes import EndKind
from ...protocol.messages import Departure
from ...protocol.plan import Stage
from ...protocol.resources import Resources
from ..decisions import RunMustEnd
from ..scheduling.ready import ReadyQueue
from ..scheduling.topology import RemoteTopology
from ..state.records import AgentState
from .hosts import HostProvisioner
from .provisioner import Parts

TRIES_AT_FIRST = 3  # before a host that has never answered is no longer waited for
GIVE_UP_AFTER = 3600.0  # with work to do and no host for it
FAREWELL_SECONDS = 20.0
HOSTS_NAMED = 100


@dataclass
class Reach:
    """How the backend has fared with one host."""

    is_up: bool = False
    has_answered: bool = False
    failures: int = 0  # to connect, in a row
    why_down: str = ""


class RemoteProvisioner(HostProvisioner):
    """Keeps an agent on every host that answers. A host gets a new one only when the last is known to be over."""

    remedy = "Check the hosts with `outlast doctor`, then run again."

    def __init__(self, parts: Parts, topology: RemoteTopology) -> None:
        super().__init__(parts, topology)
        self._remote = topology
        self._hosts = {name: Reach() for name in topology.node_names}
        self._exiting: set[AgentState] = set()  # dismissed, but not yet seen to be over
        self._over: set[str] = set()
        self._avoided: frozenset[str] = frozenset()
        self._stuck_since: float | None = None
        self._sizes_are_checked = False

    def observe(self, observation: Observation) -> None:
        super().observe(observation)
        if isinstance(observation, AgentEnded):
            self._over.add(observation.agent)
            self._exiting.discard(self._state.agent(observation.agent))
        elif isinstance(observation, HostUp):
            self._hosts[observation.host] = Reach(is_up=True, has_answered=True)
        elif isinstance(observation, HostDown):
            host = self._hosts[observation.host]
            host.is_up, host.failures, host.why_down = False, observation.failures, observation.why
            if host.failures == TRIES_AT_FIRST:
                self._out.note(
                    f"{observation.host} cannot be reached ({host.why_down}). It is tried again now and then."
                )

    def watch(self) -> None:
        avoided = frozenset(self._hosts if self._state.ending else self._state.node_history.out_of_service)
        if avoided != self._avoided:
            self._avoided = avoided
            self._out.tell_backend(AvoidHosts(avoided))

    def may_start(self) -> bool:
        """Not before every size of task is known to fit a host, or every host has had its chance to say."""
        if self._sizes_are_checked:
            return True
        stages = [stage for stage in self._state.stages.values() if stage.wanted and not stage.spec.sizing]
        sizes = [(stage.spec, stage.spec.resources) for stage in stages]
        sizes += [(queue.stage.spec, queue.size) for queue in self._queues.active()]
        self._refuse_misfits(sizes)
        known, quarantined = self._remote.capacities, self._state.node_history.out_of_service
        is_settled = all(name in known or host.failures or name in quarantined for name, host in self._hosts.items())
        all_fit = all(any(capacity.holds(size) for capacity in known.values()) for _, size in sizes)
        self._sizes_are_checked = is_settled or all_fit
        return self._sizes_are_checked

    def review(self) -> None:
        self._make_room()
        super().review()
        queues = [queue for queue in self._queues.active() if not self._placement.is_stranded(queue)]
        if self._state.assigned or not queues:
            self._stuck_since = None
            return
        self._refuse_misfits([(queue.stage.spec, queue.size) for queue in queues])
        down = self._hosts_in_the_way(queues)
        if down is None:
            self._stuck_since = None
        else:
            self._wait_for(down)

    def is_out_of_reach(self, agent: AgentState) -> bool:
        return self._hosts[agent.node].failures > 0 or (self._fleet.silence(agent) or 0) > FAREWELL_SECONDS

    def leftovers(self) -> ShutDownDone:
        if hosts := sorted({agent.node for agent in self._exiting if not agent.is_dead}):
            why = f"{some_of(hosts)} did not answer, so tasks may still be running there."
            return ShutDownDone(False, f"{why} `outlast cancel` tries again.")
        return ShutDownDone()

    def waiting_for(self) -> list[str]:
        down = [name for name, host in self._hosts.items() if host.failures]
        return [f"{some_of(down)} to answer ({self._hosts[down[0]].why_down})"] if down else super().waiting_for()

    def _can_reach(self, host: str) -> bool:
        return host in self._hosts

    def _is_free(self, host: str) -> bool:
        return self._hosts[host].is_up and not any(agent.node == host for agent in self._exiting)

    def _is_wanted(self, host: str) -> bool:
        if not self._sizes_are_checked:
            return host not in self._remote.capacities
        sizes = [queue.size for queue in self._queues.active()]
        return any(size.host in (None, host) and self._remote.may_hold(host, size) for size in sizes)

    def _end(self, agent: AgentState, departure: Departure) -> None:
        if agent.id not in self._over:
            self._exiting.add(agent)
            super()._end(agent, departure)

    def _refuse_misfits(self, sizes: list[tuple[Stage, Resources]]) -> None:
        if problems := {why: None for stage, size in sizes if (why := self._remote.validate(stage, size))}:
            raise RunMustEnd(EndKind.REFUSED, "\n".join(problems))

    def _make_room(self) -> None:
        """At the site's `nodes`, an idle host that the work cannot use gives way to one that it may."""
        agents, most = list(self._state.agents.values()), self._state.plan.site.nodes
        if most and len(agents) >= most and any(map(self._is_wanted, self._hosts)):
            for agent in agents:
                if agent.up_at is not None and not agent.tasks and not self._is_wanted(agent.node):
                    self._fleet.dismiss(agent, "the work needs another host")

    def _hosts_in_the_way(self, queues: list[ReadyQueue]) -> dict[str, Reach] | None:
        """Those whose being down keeps all of the work waiting. None if some of it has hosts enough."""
        down: dict[str, Reach] = {}
        for queue in queues:
            eligible = self._remote.eligible(queue.stage.spec, queue.size)
            names = [
                name for name in self._hosts if name in eligible and name not in self._state.node_history.out_of_service
            ]
            failing = {name: self._hosts[name] for name in names if self._hosts[name].failures}
            if len(names) - len(failing) >= queue.size.nodes:
                return None
            down |= failing
        return down

    def _wait_for(self, down: dict[str, Reach]) -> None:
        """Hosts that never answered are the user's to fix. Those that did may come back."""
        now = self._out.now.steady
        if self._stuck_since is None:
            self._stuck_since = now
        whys = {name: host.why_down for name, host in down.items()}
        reasons = "".join(f"\n  {name}: {why}" for name, why in list(whys.items())[:HOSTS_NAMED])
        has_run = any(host.has_answered for host in down.values()) or any(agent.node in down for agent in self._exiting)
        is_hopeless = bool(down) and all(host.failures >= TRIES_AT_FIRST for host in down.values())
        if is_hopeless and (self._state.plan.is_ad_hoc or not has_run):
            remedy = "Make `ssh HOST python3 -V` work without a prompt."
            raise RunMustEnd(EndKind.REFUSED, f"No host that the work needs could be used:{reasons}\n{remedy}", whys)
        if now - self._stuck_since > GIVE_UP_AFTER:
            message = f"No host has answered for {duration(GIVE_UP_AFTER)}:{reasons}\nRun again to resume."
            raise RunMustEnd(EndKind.STOPPED, message, whys)
