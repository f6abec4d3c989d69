"""The nodes that a job keeps off: when it is submitted, and for as long as it waits."""

from __future__ import annotations

from collections.abc import Iterable

from ....protocol.backend import ExcludeNodes
from ....protocol.causes import NodeState
from ....protocol.facts import JobOrdered
from ....protocol.plan import Stage
from ....protocol.resources import Resources
from ...scheduling.placement import PATIENCE
from ..provisioner import Parts
from . import tuning
from .allocation import Allocation
from .cluster import ClusterTopology


class Exclusions:
    """A waiting job is changed where it stands, since a new one would lose its place in the queue."""

    def __init__(self, parts: Parts, cluster: ClusterTopology) -> None:
        self._out, self._state = parts.out, parts.out.state
        self._cluster, self._supply = cluster, parts.placement.supply
        self._lost_until: dict[str, float] = {}
        self._is_in_doubt = False  # a job with exclusions was refused, so the next has none
        self._refusals = 0
        self._bad: frozenset[str] = frozenset()

    def lost_node(self, node: str) -> None:
        self._lost_until[node] = self._out.now.steady + tuning.AVOID_LOST_NODE

    def for_new_job(self, stage: Stage, size: Resources, nodes: int, shunned: Iterable[str]) -> tuple[str, ...]:
        if self._is_in_doubt or self._refusals >= tuning.REFUSALS_TO_DROP_A_FEATURE:
            return ()
        groups = [*self._bad_nodes(size), shunned, self._recently_lost()]
        return self._as_far_as_possible(stage, size, nodes, groups)

    def _recently_lost(self) -> list[str]:
        return [node for node, until in self._lost_until.items() if self._out.now.steady < until]

    def refused(self) -> None:
        """One stale name spoils the list. A job that lands on a bad node is given back."""
        self._is_in_doubt = True

    def answered(self, was_taken: bool, had_any: bool) -> None:
        if was_taken:
            self._refusals = 0 if had_any else self._refusals + self._is_in_doubt
        self._is_in_doubt = False

    def have_changed(self) -> bool:
        """Whether jobs wait, and the bad nodes are others than at the last call."""
        stats = self._state.node_history
        before, self._bad = self._bad, frozenset([*stats.out_of_service, *stats.sick_gpus])
        return before != self._bad and any(agent.heard_at is None for agent in self._state.agents.values())

    def update(self, allocations: list[Allocation]) -> None:
        """Just after a poll."""
        state, changes = self._state, dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]]()
        is_any_node_bad = bool(state.node_history.out_of_service or state.node_history.sick_gpus)
        are_refused = self._refusals >= tuning.REFUSALS_TO_DROP_A_FEATURE
        for each in allocations:
            order, is_fixed, each.keeps_its_exclusions = each.order, each.keeps_its_exclusions, False
            if not each.is_queued or each.unusable or not (is_any_node_bad or order.excluded or each.excluded):
                continue
            if order.stage not in state.stages or order.size is None or are_refused:
                continue
            stage = state.stages[order.stage].spec
            wanted = self._for_waiting_job(order, stage, order.size)
            if is_fixed and not set(wanted).issuperset(order.excluded):
                each.unusable = "its job excluded a node that is now back in use"
            elif wanted != each.excluded:
                each.excluded = wanted
                changes.setdefault((wanted, self._cluster.options(stage)), []).append(order.job)
        for (nodes, options), jobs in changes.items():
            self._out.tell_backend(ExcludeNodes(jobs, nodes, options))

    def _for_waiting_job(self, order: JobOrdered, stage: Stage, size: Resources) -> tuple[str, ...]:
        records = self._state.node_history.nodes
        cleared = {name for name in order.excluded if name in records and records[name].since >= order.at}
        kept = [name for name in order.excluded if name not in cleared or not records[name].state.takes_work]
        if self._out.now.wall - order.at > PATIENCE:  # its task would settle for those by now
            kept = [name for name in kept if name in self._recently_lost()]
        return self._as_far_as_possible(stage, size, len(order.agents), [*self._bad_nodes(size), kept])

    def _bad_nodes(self, size: Resources) -> list[list[str]]:
        """Those that matter most come first."""
        nodes = self._state.node_history
        quarantined = [node.name for node in nodes.in_state(NodeState.QUARANTINED)]
        return [quarantined + self._supply.short_of_gpus(size), list(nodes.out_of_service)]

    def _as_far_as_possible(
        self, stage: Stage, size: Resources, nodes: int, groups: list[Iterable[str]]
    ) -> tuple[str, ...]:
        """Exclude each group of nodes in turn, unless that would leave the job too few."""
        eligible, excluded = self._cluster.eligible(stage, size), set[str]()
        for more in groups:
            wider = excluded | {node for node in more if node in eligible}
            if len(eligible) - len(wider) >= nodes:
                excluded = wider
        return tuple(sorted(excluded))
