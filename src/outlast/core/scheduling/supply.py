"""How many of a site's nodes are left for a task."""

from __future__ import annotations

from collections.abc import Iterable

from ...protocol.causes import NodeState
from ...protocol.plan import Stage
from ...protocol.resources import Resources
from ..state.run import RunState
from .topology import Topology


class NodeSupply:
    """Each answer costs in proportion to the nodes that are out of service, and not to all."""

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
