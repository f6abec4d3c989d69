"""What the core knows of a site's nodes, for the sites whose hosts are fixed. `cluster` has the batch kind."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from ...base.errors import did_you_mean
from ...base.text import plural
from ...protocol.causes import NodeState
from ...protocol.inventory import OwnJob, ThisMachine
from ...protocol.plan import Site, Stage
from ...protocol.resources import Capacity, Resources

if TYPE_CHECKING:  # `outlast run` needs a topology, and starts sooner without the state
    from ..state.run import RunState

_PLENTY = 1 << 40  # of whatever is not known yet


class Topology:
    """A fixed set of nodes, any of which may run anything. Each kind of site refines it."""

    gangs_share_a_job = False
    remembers_nodes = True  # whether a node that is quarantined stays so for later runs
    ends_at: float | None = None  # when all of the nodes are taken away

    def __init__(self, nodes: Collection[str] = ()) -> None:
        self.node_names = nodes
        self.capacities: dict[str, Capacity] = {}

    def learn(self, node: str, capacity: Capacity) -> None:
        """An agent has said what it has there."""
        self.capacities[node] = capacity

    def revise(self, site: Site) -> None:
        """An edit has changed the site's keys, but not where it is."""

    def gpus_on(self, node: str) -> int:
        """How many GPUs a task could have there; 0 if that is not known."""
        return int(self.capacities[node].gpus) if node in self.capacities else 0

    def pool(self, stage: Stage, size: Resources) -> str:
        """Tasks run only on agents that were ordered for their pool."""
        return ""

    def eligible(self, stage: Stage, size: Resources) -> Collection[str]:
        """The site's nodes that could run such a task, held or not."""
        if size.host:
            return [size.host] if size.host in self.node_names else []
        return self.node_names

    def ceiling(self, stage: Stage, size: Resources) -> tuple[int | None, float | None]:
        """The most memory and time that such a task could be given."""
        return None, None

    def most_memory(self, stage: Stage, size: Resources) -> int:
        """The memory that a new agent for such tasks could have; 0 where agents come in one size."""
        return 0

    def validate(self, stage: Stage, size: Resources) -> str | None:
        """Why such a task could never run here, if it could not."""
        return None


class LocalTopology(Topology):
    """This machine alone."""

    remembers_nodes = False

    def __init__(self, machine: ThisMachine) -> None:
        super().__init__([machine.host])
        self._machine = machine

    def revise(self, site: Site) -> None:
        self._machine = self._machine._replace(cpus=site.survey["capacity"][0])

    def ceiling(self, stage: Stage, size: Resources) -> tuple[int | None, float | None]:
        return self._machine.mem, None

    def validate(self, stage: Stage, size: Resources) -> str | None:
        machine = self._machine
        if size.nodes > 1 or size.host not in (None, machine.host):
            return too_big(stage, size, f"this runs only on {machine.host}", "Choose a site with --on")
        here = Capacity(machine.cpus, machine.mem, machine.count_gpus() if size.gpus else 0)
        if here.holds(size):
            return None
        remedy = f"Ask for less, or allow more with -j {size.cpus}" if size.cpus > here.cpus else "Ask for less"
        return too_big(stage, size, f"this machine has {here.describe()}", remedy + ", or choose a site with --on")


class RemoteTopology(Topology):
    """Hosts that are taken to fit anything until they have said what they have."""

    def __init__(self, site: Site, hosts: list[str]) -> None:
        super().__init__(dict.fromkeys(hosts))
        self._site = site

    def revise(self, site: Site) -> None:
        self._site = site

    def eligible(self, stage: Stage, size: Resources) -> Collection[str]:
        return {host for host in super().eligible(stage, size) if self.may_hold(host, size)}

    def may_hold(self, host: str, size: Resources) -> bool:
        return host not in self.capacities or self.capacities[host].holds(size)

    def ceiling(self, stage: Stage, size: Resources) -> tuple[int | None, float | None]:
        return max((capacity.mem for capacity in self.capacities.values()), default=None), None

    def validate(self, stage: Stage, size: Resources) -> str | None:
        if size.host and size.host not in self.node_names:
            hint = did_you_mean(size.host, self.node_names)
            return f'{stage.at("resources")}: "{size.host}" is not one of the site\'s hosts. {hint}'
        if size.nodes > (self._site.nodes or size.nodes):
            return too_big(stage, size, f"the site's `nodes` is {self._site.nodes}")
        if size.nodes > len(super().eligible(stage, size)):
            return too_big(stage, size, f"the site has {plural(len(self.node_names), 'host')}")
        if size.nodes > len(self.eligible(stage, size)):
            return too_big(stage, size, f"the largest host has {max(self.capacities.values()).describe()}")
        return None


class OwnJobTopology(Topology):
    """The nodes of the user's own job, of which only the CPUs are known beforehand."""

    def __init__(self, site: Site, allocation: OwnJob) -> None:
        super().__init__(allocation.cpus)
        self._site = site
        self.allocation = allocation
        self.ends_at = allocation.ends_at

    def revise(self, site: Site) -> None:
        self._site = site

    def eligible(self, stage: Stage, size: Resources) -> Collection[str]:
        return {node for node in super().eligible(stage, size) if self._capacity(node).holds(size)}

    def validate(self, stage: Stage, size: Resources) -> str | None:
        if len(self.eligible(stage, size)) >= size.nodes:
            return None
        job, cpus, _ = self.allocation
        known = max(self.capacities.values(), default=None)
        each = known.describe() if known else plural(max(cpus.values()), "CPU")
        where = f"job {job}, which this runs in, has {plural(len(cpus), 'node')} of {each}"
        return too_big(stage, size, where, "Ask salloc or sbatch for more, or use a site with `mode: pool`")

    def _capacity(self, node: str) -> Capacity:
        cpus = min(self.allocation.cpus[node], self._site.cpus or _PLENTY)
        return self.capacities.get(node) or Capacity(cpus, _PLENTY, _PLENTY)


def too_big(stage: Stage, size: Resources, where: str, remedy: str = "Ask for less") -> str:
    return f"{stage.at('resources')}: a task needs {size.describe()}, but {where}. {remedy}."


class NodeSupply:
    """How many nodes are left for a task. An answer costs in proportion to those out of service, not to all."""

    def __init__(self, state: RunState, topology: Topology) -> None:
        self._state, self._topology = state, topology

    def has_enough(self, stage: Stage, size: Resources, without: Iterable[str] = ()) -> bool:
        """Whether one task could have its nodes now, leaving out these and the ones that are paused or quarantined."""
        return self._count(stage, size, {*without, *self._state.node_history.out_of_service}) >= size.nodes

    def is_exhausted(self, stage: Stage, size: Resources, counts_paused: bool = False) -> bool:
        """Whether too many are quarantined, or paused too. Where the site names no nodes, there are always more."""
        stats = self._state.node_history
        if not (stats.out_of_service or stats.sick_gpus):
            return False
        lost = {
            name for name, node in stats.out_of_service.items() if counts_paused or node.state is NodeState.QUARANTINED
        }
        return self._count(stage, size, lost) < min(size.nodes, len(self._topology.eligible(stage, size)))

    def short_of_gpus(self, size: Resources) -> list[str]:
        """The nodes on which too few sound GPUs are left for such a task."""
        sick = self._state.node_history.sick_gpus if size.gpus else {}
        return [node for node, gpus in sick.items() if 0 < self._topology.gpus_on(node) < len(gpus) + size.gpus]

    def _count(self, stage: Stage, size: Resources, without: set[str]) -> int:
        nodes = self._topology.eligible(stage, size)
        return len(nodes) - sum(name in nodes for name in without.union(self.short_of_gpus(size)))
